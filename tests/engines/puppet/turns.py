"""The ways in which a script can go on from what its turn holds so far, whoever wrote that."""

from string import Template

from .calls import WEATHER_CALL

# What an engine's grammar for a required or named tool may demand in place of the family's own call.
FORCED_CALLS = [
    '[{"name": "get_weather", "parameters": {"city": "Paris"}}]',
    '[{"name": "get_weather", "arguments": {"city": "Paris"}}]',
    '{"city": "Paris"}',
]


class Turns:
    """Lists the ways to go on, best first. The later ones are for a grammar that forbids the earlier.

    Each is a pair: bytes that stand as they are, and text to write after them. `as_bytes` gives the bytes of the
    tokens that a text is written in.
    """

    def __init__(self, family, script, wants_to_think, as_bytes):
        self.family, self.script, self.wants_to_think, self.as_bytes = family, script, wants_to_think, as_bytes
        self.end = family.ends[0]
        self.call_end = family.call_end or self.end
        self.thought = f"{family.opener}¦{script.thought * script.repeat}"
        self.opener, self.closer = as_bytes(family.opener.rstrip("\n")), as_bytes(family.closer)

    def after(self, written):
        if self.script.raw is not None:
            raw = self._with_markers(self.script.raw)
            if self.as_bytes(raw).startswith(written):
                return [(b"", raw)]
        if self.closer in written:
            head = written[: written.rindex(self.closer) + len(self.closer)]
            before = _with_whitespace(head, written)
            if written.startswith(self.opener, len(before)):  # a continued message has opened the thinking again
                return [(before + kept, text) for kept, text in self._thinking(written[len(before) :])]
            return self._after_a_cut(written) + self._after_the_closer(head, written)
        if self.wants_to_think or written.startswith(self.opener):
            return self._thinking(written)
        return self._without_thinking()

    def _thinking(self, written):
        family, script = self.family, self.script
        closing = family.pad + family.closer
        ending = closing if script.close else family.pad + self._bodies()[0] if script.call else self.end
        ways = [(b"", self.thought + ending), (b"", self.thought + closing), *self._without_thinking()]
        ways += [(b"", f"{family.opener}¦{body}") for body in self._bodies()]
        if any(self.as_bytes(text).startswith(written) for _, text in ways):
            return ways
        if written.startswith(self.opener):
            return [(written, closing)]  # the thought is in somebody else's words, so it is brought to an end
        return []

    def _without_thinking(self):
        if self.family.next_message:  # the first message needs its header too
            return [(b"", text.removeprefix(self.family.next_message)) for text in self._led_bodies() + self._bodies()]
        return [(b"", body) for body in self._bodies()]

    def _after_a_cut(self, written):
        if self.script.after_cut is None or written.startswith(self.as_bytes(self.thought + self.family.pad)):
            return []
        head = written[: written.index(self.closer) + len(self.closer)]
        text = self._with_markers(self.script.after_cut)
        texts = [text, text.replace(self.family.closer, "")]  # a grammar may forbid a second closer
        starts = [(head, self.family.lead), (_with_whitespace(head, written), "")]
        return [(kept, lead + text) for text in texts for kept, lead in starts]

    def _after_the_closer(self, head, written):
        led = [(head, text) for text in self._led_bodies()]
        bare = [(_with_whitespace(head, written), body) for body in self._bodies()]
        thought = head.removesuffix(self.closer).replace(self.as_bytes(self.family.opener.strip()), b"")
        # A template that closes an empty thought has written all the whitespace that the model expects.
        return bare + led if not thought.strip() and not self.family.lead.strip() else led + bare

    def _bodies(self):
        """Gives the call or the answer and then its alternatives, each to the end of the turn."""
        answers = [answer + self.end for answer in (self.script.answer, *self.script.forced)]
        if not self.script.call:
            return answers
        calls = [self.family.call, *self.family.other_calls]
        bodies = [self._written(each) + self.call_end for each in self._preferred_calls()]
        bodies += [call + self.call_end for call in calls] + [call + self.end for call in calls + FORCED_CALLS]
        if self.script.reluctant:
            return [answers[0], self.script.answer + bodies[0], *bodies]
        return bodies + answers

    def _preferred_calls(self):
        """Gives the script's own calls, and then the first alone, for a grammar that allows only one."""
        return [self.script.calls, self.script.calls[:1]] if self.script.calls else []

    def _written(self, calls):
        calls = self.family.call_form.write(calls, self.script.earlier_calls)
        if self.family.call_leads:  # the calls are a message of their own, so `_call_messages` adds the text
            return calls
        before, after = self.script.around_calls
        return before + calls + after

    def _call_messages(self):
        """Gives the calls with their headers, for a family that has `call_leads`."""
        family, (before, _) = self.family, self.script.around_calls
        preamble = Template(family.call_form.preamble).substitute(text=before) if before else ""
        return [
            preamble + Template(lead).substitute(name=calls[0][0]) + self._written(calls) + self.call_end
            for calls in [*self._preferred_calls(), [WEATHER_CALL]]
            for lead in family.call_leads
        ]

    def _led_bodies(self):
        """Gives the bodies as they follow a closer."""
        family, bodies = self.family, self._bodies()
        calls = self._call_messages() if self.script.call else []
        if family.call_leads and self.script.call:  # under an answer's header, the arguments would be no call
            bodies = [self.script.answer + self.end, *bodies]
            calls = [family.lead + bodies[0], *calls] if self.script.reluctant else calls
        return calls + [lead + body for lead in (family.lead, *family.other_leads) for body in bodies]

    def _with_markers(self, text):
        family = self.family
        reopen = f"{family.next_message}{family.opener}¦"
        filled = Template(text).safe_substitute(
            open=f"{family.opener}¦",
            close=family.pad + family.closer,
            lead=family.lead,
            reopen=reopen,
            interrupt=family.closer + reopen if family.next_message else reopen,
            tool_opener=family.tool_opener,
            call=Template([*family.call_leads, family.lead][0]).substitute(name=WEATHER_CALL[0]) + family.call,
        )
        return filled + (self.call_end if text.endswith(("$call", "${call}")) else self.end)


def _with_whitespace(head, written):
    """Extends the start of `written` over the whitespace that follows it there."""
    return written[: len(written) - len(written[len(head) :].lstrip())]
