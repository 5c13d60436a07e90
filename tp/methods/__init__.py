"""The built-in training methods, one folder each.

A method's config.py never imports torch. Its loop.py is written against `tp.loop`.
"""
