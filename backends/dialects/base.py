"""Defines what the proxy must know about a kind of engine.

A dialect holds what is true of every release of its engine. What differs between releases, or depends on an
engine's flags, is found by probing and kept in `Capabilities`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from middleware.events import FinishReason
from middleware.packed import Packed
from middleware.split.token_text import TokenText
from middleware.steps import Step
from middleware.types import Json


class Dialect(ABC):
    """Describes one kind of engine: the fields that it takes, and the habits that the proxy must allow for."""

    name: str  # a model's `owned_by` begins with this
    version_path: str
    progress_path: str | None  # this answers 200 once the engine has generated anything, and waits in no queue
    complete_since: str  # the oldest release with every feature
    checks_model: bool  # it refuses a model that it does not list
    batch_detokenize: bool  # its /detokenize takes several runs of ids at once
    knows_special: bool  # its /detokenize can skip special tokens, which shows which they are
    text_lags_with_stop: bool  # it sends text later than its ids if the request has a stop string
    echoes_broken_prompt: bool  # it repeats a prompt that ends inside a character
    appends_continuation: bool  # a continued message follows the usual generation prompt, as text
    always_cues: bool  # its chat route ignores `add_generation_prompt`, which its /tokenize may refuse
    parser_reads_prompt: bool  # its reasoning parser sees that a prompt has closed the thinking
    stop_field: str  # a choice names here the stop string or token that ended it
    final_ids_field: str | None  # a choice has its ids here at the end, if a stream does not have them in each chunk
    stream_flags: Mapping[str, object]  # these ask for ids and raw text on a stream
    whole_flags: Mapping[str, object]  # and these in a reply that is not streamed
    whole_only: tuple[str, ...]  # a stream refuses these options, or answers them in another shape

    @abstractmethod
    def prompt_ids(self, ids: list[int] | Packed) -> Json:
        """Returns the fields that give a chat request its prompt as ids."""

    @abstractmethod
    def own_grammar(self, body: Json) -> Json:
        """Returns a copy of a body in which the other engine's grammar fields are translated, or they would be lost."""

    def keep_parser(self, body: Json) -> None:
        """Undoes, in `body`, any flag that bypasses the engine's reasoning parser."""
        return

    def prepare_for_cut(self, body: Json) -> None:
        """Adds to `body` what is needed to get a stream's final ids after ending it early."""
        return

    def prepare_for_abort(self, body: Json) -> bool:
        """Adds to `body` what `abort_for` needs, and returns whether the request can then be aborted."""
        return False

    def abort_for(self, body: Json) -> tuple[str, Json] | None:
        """Returns the path and the body that end this request while its stream stays open, if the engine has them."""
        return None

    def avoid_echo(self, body: Json) -> bool:
        """Changes `body` so that its prompt is not repeated. Returns whether `check_echo` must still see the prompt."""
        return False

    def check_echo(self, prompt: Sequence[int], token_text: TokenText) -> None:
        """Refuses a prompt that the engine is about to repeat. This may raise `NeedsText`."""
        return

    def unstreamable(self, body: Json) -> list[str]:
        """Returns the options in a body that need the reply in one piece. Zero is a real value of `prompt_logprobs`."""
        return [name for name in self.whole_only if body.get(name) is not None and body[name] is not False]

    def ending(self, reason: FinishReason, stop: str | int | None = None) -> Step:
        """Returns the step with which this engine would have ended a choice, for one that the proxy ends."""
        return Step(
            finish=reason, stop_string=stop if isinstance(stop, str) else None, choice_fields={self.stop_field: stop}
        )
