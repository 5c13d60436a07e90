"""The command line: parse, call, print. One file holds one group of commands.

It may import any login-node package, and nothing imports it.
"""
