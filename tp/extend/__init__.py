"""The hooks that plugins implement, the types that they hand over, and the registry that finds them.

It loads a component's code when that is first used, and never imports torch.
"""
