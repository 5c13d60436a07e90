# The lowest config layer. Defaults stand in the schema; this holds only where PPO departs from a shared section's.
checkpointing:
  metric_name: val/accuracy
  higher_is_better: true
