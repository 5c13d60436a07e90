"""`tp plan --verify`: the real trainer at the job's real size and layout, on the meta device.

`spec` says what to run, `rank` runs it in a child process, and `findings` sets the result beside the plan.
"""
