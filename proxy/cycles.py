"""Keeps requests out of reference cycles, where their prompts would wait for a rare full collection."""


def drop_frames(error: BaseException | None) -> None:
    """Clears the tracebacks of an error and its causes, whose frames would keep the request alive."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        error.__traceback__, error = None, error.__cause__ or error.__context__
