"""Scripts, which tell the puppet what to write, and transcripts of what it then read and wrote.

Both are files in the model's folder, which is how a test and the engine's worker share them.
"""

import itertools
import json
import re
import tomllib
from dataclasses import asdict, dataclass, field
from pathlib import Path

READY_MADE = tomllib.loads(Path(__file__).with_name("scripts.toml").read_text(encoding="utf-8"))
SCRIPT_TAG = re.compile(r"script:(\w+)")
# Text is handled as bytes, with this byte on each side of an added token, so that a marker differs from its spelling.
FENCE = b"\xff"


@dataclass
class Script:
    """What to write. In any text, `¦` forces a token boundary and is dropped, so `</¦think>` is a spelled tag.

    `raw` and `after_cut` may name the family's own markers:
        $open, $close   what begins and ends the thinking
        $lead           what comes between the closer and the answer
        $reopen         what begins thinking again straight after a closer
        $interrupt      what begins thinking again in the middle of an answer
        $tool_opener    the start of a tool call
        $call           a whole tool call, as it follows the closer
    """

    thought: str = "Start at 2 and count: 3, 4, 5.\n\nA parrot 🦜 says 五. So it is 5."
    repeat: int = 1  # how many times the thought is written
    close: bool = True  # if not, the thought runs straight into the call or the end of the turn
    answer: str = "The answer is **5**."
    call: bool = False  # whether it calls get_weather in place of answering
    calls: list = None  # with `call`: the names and arguments that it prefers to get_weather for Paris
    earlier_calls: int = 0  # how many the conversation holds, for a family that numbers them
    around_calls: tuple = ("", "")  # what it says before and after `calls`
    reluctant: bool = False  # with `call`: whether it answers unless a grammar forbids that
    forced: list = field(default_factory=lambda: ['{"answer": 5}'])  # if a grammar forbids the answer
    raw: str = None  # the whole turn, without its end token; once somebody else changes it, the fields above apply
    after_cut: str = None  # what it writes in place of the answer if somebody else closed its thinking
    seconds_per_token: float = 0  # a delay of its own, which holds up the engine's other requests too
    instead: dict = field(default_factory=dict)  # words, and the tag of the script for a prompt that holds them


@dataclass
class Transcript:
    """One request, as the model saw it. A piece is a token's bytes, between fences if it is an added token.

    The model may write a few tokens more than the engine sends before an abort. On SGLang it never sees the last
    token of a request, so that one is missing.
    """

    prompt_ids: list
    prompt_pieces: list
    turn_start: bytes  # the part of the model's own turn that the prompt already held
    ids: list = field(default_factory=list)
    pieces: list = field(default_factory=list)
    overruled: bool = False  # whether a grammar or a ban kept the model from a token that it wanted
    wants_to_end: bool = False  # whether it came to the end of its script

    @property
    def prompt(self):
        return text_of(self.prompt_pieces)

    @property
    def text(self):
        return text_of(self.pieces)


def text_of(pieces):
    return b"".join(pieces).replace(FENCE, b"").decode(errors="replace")


class ScriptFolder:
    def __init__(self, model_folder):
        self.path = Path(model_folder, "scripts")
        self.path.mkdir(exist_ok=True)
        self._numbers = itertools.count()

    def add(self, script):
        """Stores a script, and gives the tag that picks it."""
        name = f"n{next(self._numbers):04}"
        (self.path / f"{name}.json").write_text(json.dumps(asdict(script)))
        return f"script:{name}"

    def call_when_asked_for_the_weather(self):
        """Changes the default script, so that the model calls the tool that `thinkproxy check` offers."""
        script = Script(instead={"weather in Paris": "script:call"})
        (self.path / "default.json").write_text(json.dumps(asdict(script)))

    def pick(self, prompt):
        """Gives the name and the script that the prompt's last tag asks for."""
        name = ["default", *SCRIPT_TAG.findall(prompt)][-1]
        stored = self.path / f"{name}.json"
        script = Script(**json.loads(stored.read_text()) if stored.exists() else READY_MADE.get(name, {}))
        return next((self.pick(tag) for words, tag in script.instead.items() if words in prompt), (name, script))

    def record(self, name, request, **facts):
        """Adds a line to a script's log. Bytes are written in hexadecimal."""
        with (self.path / f"{name}.log").open("a") as log:
            log.write(json.dumps({"request": request, **facts}, default=bytes.hex) + "\n")

    def transcripts(self, tag):
        """Gives the requests that have used a script, oldest first."""
        log = self.path / f"{tag.removeprefix('script:')}.log"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []  # the last may be half written
        found = {}
        for line in map(json.loads, lines):
            if "prompt_ids" in line:
                pieces = [bytes.fromhex(piece) for piece in line["prompt_pieces"]]
                found[line["request"]] = Transcript(line["prompt_ids"], pieces, bytes.fromhex(line["turn_start"]))
            elif "wants_to_end" in line:
                found[line["request"]].wants_to_end = True
            else:
                transcript = found[line["request"]]
                transcript.ids.append(line["id"])
                transcript.pieces.append(bytes.fromhex(line["piece"]))
                transcript.overruled |= line["overruled"]
        return list(found.values())
