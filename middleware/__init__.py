"""Holds the logic: formats, splitting, controls and each API's bytes. It does no I/O, and knows no engine."""


def is_compiled() -> bool:
    """Whether this is the build in which mypyc has compiled the token path."""
    from middleware import steps

    return not steps.__file__.endswith(".py")
