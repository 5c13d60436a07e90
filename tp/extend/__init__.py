"""The hooks that plugins implement, the types that they hand over, and the registry that finds them.

It imports only config, and loads a component's code when that is first used.
"""
