"""The turns that the puppet plays for an agent, with that agent's own tools.

Each turn reads a file that holds the tag of the next turn's script. So a task goes on only if the agent has run the
call and its result has reached the model.
"""

from dataclasses import dataclass

from tests.engines.puppet.families import FAMILIES

from .isolation import WORK

FAMILY = "qwen3.6"  # its template refuses a system message that is not first
LAST_WORDS = "The file is written."
RESULT_PATH, RESULT = f"{WORK}/result.txt", 'A parrot 🦜 says "五".\nSo it is 5.'
TITLE_REQUEST = "You are a title generator"  # opencode sends this beside its first request, with the same question


@dataclass
class Turn:
    """One turn's script, which both engines know by the same tag."""

    engines: list
    tag: str
    thought: str

    def transcripts(self):
        """Gives the engine requests that played this turn, in the order of the engines."""
        return [transcript for engine in self.engines for transcript in engine.transcripts(self.tag)]

    @property
    def opening(self):
        """The first sentence of the thought, which a cut leaves in place."""
        return self.thought.partition(".")[0]

    def is_extended_by(self, following):
        """Whether the next turn's prompt begins with this one's ids, and then with all that the model wrote."""
        legs, after = self.transcripts(), following.transcripts()[0]
        same_ids = after.prompt_ids[: len(legs[0].prompt_ids)] == legs[0].prompt_ids
        return same_ids and after.prompt.startswith(legs[-1].prompt + legs[-1].text)


def written_call(name, arguments):
    """Gives a tool call as `FAMILY` writes it."""
    return FAMILIES[FAMILY].call_form.write([(name, arguments)])


class Task:
    """Builds a task from its last turn to its first, since each turn names the next."""

    def __init__(self, agent, isolation, engines):
        self.agent, self.isolation, self.engines = agent, isolation, engines
        self._title = self.turn("It needs a title.", "Files")

    def turn(self, thought, answer, instead=None):
        """Adds a turn. `instead` has words, and the turn to play for a prompt that holds them."""
        others = {words: turn.tag for words, turn in (instead or {}).items()}
        (tag,) = {engine.script(thought=thought, answer=answer, instead=others) for engine in self.engines}
        return Turn(self.engines, tag, thought)

    def first_turn(self, thought, answer):
        return self.turn(thought, answer, {TITLE_REQUEST: self._title})

    def read(self, following, padding=""):
        """Gives a call that reads a new file, which leads to the following turn."""
        path = f"{WORK}/{following.tag.removeprefix('script:')}.txt"
        self.isolation.write(path, f"{padding}Go on with {following.tag}\n")
        return written_call(*self.agent.read(path))

    def write_result(self):
        return written_call(*self.agent.write(RESULT_PATH, RESULT))
