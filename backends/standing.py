"""Keeps one backend's record of failures, and the share of the requests that it may have because of them."""

import math
import time
from collections import deque

_OUTCOMES = 10  # how many of its latest requests a backend is judged by
_MOST_FAILURES = 4  # it is ejected if more of those failed
_MOST_DOUBLINGS = 5
_LEAST_SHARE = 0.1
_FORGOTTEN_AFTER = 6  # after this many times `seconds` in service, a backend's earlier ejections count no more


class Standing:
    """Says whether a backend is ejected, and lets it back gradually.

    A first ejection lasts `seconds`, and each further one twice as long as the last. The backend's share then grows
    from a tenth to the whole over another `seconds`.
    """

    def __init__(self, seconds: float) -> None:
        self.ejected = False
        self.failed_at = -math.inf  # when it last failed a request, by whoever's fault
        self._seconds = seconds
        self._ejections = 0
        self._until = 0.0  # the end of its ejection or, once it is back, the time of its return
        self._failed: deque[bool] = deque(maxlen=_OUTCOMES)

    @property
    def is_due_back(self) -> bool:
        return self.ejected and time.monotonic() >= self._until

    @property
    def share(self) -> float:
        """The part of its usual requests that the backend may have, from 0 to 1."""
        if self.ejected or not self._ejections:
            return 0 if self.ejected else 1
        return min(max((time.monotonic() - self._until) / self._seconds, _LEAST_SHARE), 1)

    @property
    def fails_often(self) -> bool:
        return sum(self._failed) > _MOST_FAILURES

    def note(self, *, failed: bool) -> None:
        self._failed.append(failed)

    def eject(self) -> float:
        """Begins an ejection, or makes one longer. Returns its length in seconds."""
        now = time.monotonic()
        if not self.ejected and now - self._until > _FORGOTTEN_AFTER * self._seconds:
            self._ejections = 0
        seconds = self._seconds * (1 << min(self._ejections, _MOST_DOUBLINGS))
        self.ejected, self._until = True, now + seconds
        self._ejections += 1
        return seconds

    def let_back(self) -> None:
        self.ejected, self._until = False, time.monotonic()
        self._failed.clear()
