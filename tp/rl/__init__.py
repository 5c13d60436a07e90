"""What every RL method has: scored groups from the policy, other models' views of them, and the policy's update.

`tp.run_rl` is the way in. The config modules, `code` and `curriculum` import no torch.
"""
