# The lowest config layer. Defaults stand in the schema; this holds only where distillation departs from a shared section's.
rewards: []
