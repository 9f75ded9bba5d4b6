"""Moves bytes between sockets without waking a task.

This is the only package that reaches below aiohttp's request and response objects, which is why
`pyproject.toml` allows only the minor release of aiohttp that it was tested with.
"""
