"""The built-in loggers. `tp.node.logger_process` runs them beside a job. Only a writer's module imports its tool."""
