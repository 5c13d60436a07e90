# The lowest config layer. Defaults stand in the schema; this holds only where self-play departs from a shared section's.
checkpointing:
  metric_name: val/reward
  higher_is_better: true
environment:
  reproducible: true
