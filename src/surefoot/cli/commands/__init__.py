"""One module per command.

A command's function has the command's name, and its docstring is the help text. It imports the library only
when it is called, so that `--help` is fast and imports no JAX.
"""
