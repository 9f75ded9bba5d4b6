"""Keeps two pieces of the answer, or of the thinking, from running together where a marker stood between them."""

from middleware.steps import Channel, Span

_MAX_NEWLINES = 2


class Seams:
    """Puts back up to two of the newlines that were dropped as padding between two pieces of one channel's text."""

    def __init__(self) -> None:
        self._dropped: dict[Channel, int] = {}  # for each channel that has had text, the newlines dropped since

    def mend(self, span: Span) -> None:
        """Puts newlines in front of the span's text, if padding was dropped since its channel last had text.

        It must be called for every span that has text, in order.
        """
        dropped = self._dropped.get(span.channel)
        if dropped is None:
            if span.channel is not Channel.TOOL and span.text.strip():
                self._dropped[span.channel] = 0
        elif span.padding:
            self._dropped[span.channel] += len(span.text)
        elif dropped:
            span.text = "\n" * min(dropped, _MAX_NEWLINES) + span.text
            self._dropped[span.channel] = 0
