"""The text of token ids, which only the engine knows.

The core cannot wait for an answer. It raises `NeedsText` before it changes anything; the caller asks the
engine, records the answers, and makes the same call again.
"""

from collections.abc import Sequence

Run = tuple[int, ...]

BROKEN = "\ufffd"  # what part of a character decodes to
SHORT_RUN = 16
_MAX_SHARED = 20_000


def shown_length(text: str, shown: str) -> int:
    """Returns how much of `text`, the end of some output, has been shown, if what was shown ends with `shown`."""
    shown = shown[-8:]
    ends = (n for n in range(len(text), 0, -1) if text[:n].endswith(shown) or shown.endswith(text[:n]))
    return next(ends, len(text)) if shown else 0


class NeedsText(Exception):
    def __init__(self, runs: list[Run], token_text: "TokenText") -> None:
        self.runs = runs
        self.token_text = token_text


class TokenText:
    """One request's view. Short runs recur (headers, the ends of prompts), so a model's requests share them."""

    def __init__(self, shared: dict[Run, str]) -> None:
        self._shared = shared
        self._own: dict[Run, str] = {}

    def of(self, *runs: Sequence[int]) -> list[str]:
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
