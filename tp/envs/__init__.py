"""The built-in environments, and the processes that run any environment.

It never imports torch. Episodes are played in `tp.rollout.player`.
"""
