"""Keeps apart the two pieces of an answer, or of the thinking, that a marker has come between."""

from middleware.steps import Channel, Span

_MAX_NEWLINES = 2


class Seams:
    """Newlines that touch a marker are dropped. Between two pieces of one text, this puts up to two of them back."""

    def __init__(self) -> None:
        self._dropped: dict[Channel, int] = {}  # for each channel that has had text, the newlines dropped since

    def mend(self, span: Span) -> None:
        """Takes each span that has text, in order, and may put newlines in front of that text."""
        dropped = self._dropped.get(span.channel)
        if dropped is None:
            if span.channel is not Channel.TOOL and span.text.strip():
                self._dropped[span.channel] = 0
        elif span.padding:
            self._dropped[span.channel] += len(span.text)
        elif dropped:
            span.text = "\n" * min(dropped, _MAX_NEWLINES) + span.text
            self._dropped[span.channel] = 0
