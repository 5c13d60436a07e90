"""The built-in loggers. `tp.launch.forward` runs them beside a job. Only a writer's module imports its tool."""
