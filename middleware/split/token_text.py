"""Gives the splitting code the text of token ids, which only the engine can decode.

That code does no I/O, so it cannot wait for the engine. It raises `NeedsText` before it changes anything. The caller
then asks the engine, records the answers, and tries again with the same arguments.
"""

from collections.abc import Sequence

Run = tuple[int, ...]  # consecutive ids that are decoded together

BROKEN = "\ufffd"  # what part of a character decodes to
SHORT_RUN = 16  # the most ids in a run whose text is shared between requests
_MAX_SHARED = 20_000  # the shared cache is emptied when it holds this many runs


def shown_length(text: str, shown: str) -> int:
    """Returns how many characters of `text` have been shown already.

    `text` is the decoded end of some output, and `shown` is the end of what the stream has given of that output.
    """
    shown = shown[-8:]
    ends = (n for n in range(len(text), 0, -1) if text[:n].endswith(shown) or shown.endswith(text[:n]))
    return next(ends, len(text)) if shown else 0


class NeedsText(Exception):
    """Asks the caller to have the engine decode `runs`, and to record the answers in `token_text`."""

    def __init__(self, runs: list[Run], token_text: "TokenText") -> None:
        self.runs = runs
        self.token_text = token_text


class TokenText:
    """Caches the decoded text of runs of ids for one request.

    Short runs, such as headers and the ends of prompts, recur. They also go into `shared`, which all of a model's
    requests use.
    """

    def __init__(self, shared: dict[Run, str]) -> None:
        self._shared = shared
        self._own: dict[Run, str] = {}

    def of(self, *runs: Sequence[int]) -> list[str]:
        """Returns the text of each run, or raises one `NeedsText` for all the runs whose text is not known."""
        keys = [tuple(run) for run in runs]
        found = [self._own.get(key, self._shared.get(key)) if key else "" for key in keys]
        if None in found:
            raise NeedsText(list({key for key, text in zip(keys, found, strict=True) if text is None}), self)
        return [text or "" for text in found]

    def record(self, run: Run, text: str) -> None:
        self._own[run] = text
        if len(run) <= SHORT_RUN:
            if len(self._shared) >= _MAX_SHARED:
                self._shared.clear()
            self._shared[run] = text
