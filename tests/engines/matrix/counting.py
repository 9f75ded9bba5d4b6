"""Works out a reply's thinking and counts from the ids that the model read and wrote, apart from the proxy."""

import itertools
import re
from dataclasses import dataclass

from tests.engines.puppet.scripts import FENCE

# Bytes that UTF-8 never holds stand for the real tokens, so that a spelled tag is not taken for one.
CLOSER, END_OF_TURN = b"\xfe", b"\xfd"


@dataclass
class Counted:
    thinking: str
    reasoning_tokens: range  # newlines that the proxy itself writes before the closer may count or not
    completion_tokens: int
    prompt_tokens: int


def count(family, legs, *, unseen_token, has_tools):
    """Counts a reply from the transcripts of its legs. `unseen_token` says that the last is in none of them."""
    first, last = legs[0], legs[-1]
    pieces = [*_turn_in_prompt(last), *last.pieces]
    given = len(_turn_in_prompt(first))  # pieces that the request's own prompt held
    from_prompts = len(pieces) - len(last.pieces)

    names = {_fenced(family.closer): CLOSER} | {_fenced(end): END_OF_TURN for end in family.ends}
    pieces = [names.get(piece, piece.replace(FENCE, b"")) for piece in pieces]
    if unseen_token:
        pieces.append(END_OF_TURN if last.wants_to_end else b"?")
    offsets = list(itertools.accumulate(map(len, pieces), initial=0))

    thinking, tokens, optional = b"", 0, 0
    for span in _thinking_pattern(family, has_tools).finditer(b"".join(pieces)):
        inside = [n for n in range(given, len(pieces)) if span.start(1) <= offsets[n] < span.end(1)]
        thinking += b"".join(pieces[n] for n in inside).strip(b"\n")
        tokens += len(inside)
        inserted = itertools.takewhile(lambda n: n < from_prompts and pieces[n].isspace(), reversed(inside))
        optional += len(list(inserted))
    reasoning_tokens = range(tokens - optional, tokens + 1)
    return Counted(thinking.decode(errors="replace"), reasoning_tokens, len(pieces) - given, len(first.prompt_ids))


def _turn_in_prompt(transcript):
    """Gives the last pieces of a prompt, which belong to the model's own turn."""
    pieces, size = [], 0
    while size < len(transcript.turn_start):
        pieces.insert(0, transcript.prompt_pieces[-1 - len(pieces)])
        size += len(pieces[0])
    return pieces


def _thinking_pattern(family, has_tools):
    bare = family.opener.strip("\n")
    # A newline after a tag is part of the thinking. One after a word, as in Gemma's `thought`, is part of the opener.
    opener = bare if bare.endswith((">", "]")) else family.opener
    enders = [CLOSER, END_OF_TURN, rb"\Z", *([re.escape(family.tool_opener.encode())] if has_tools else [])]
    return re.compile(re.escape(opener.encode()) + b"(.*?)(?:" + b"|".join(enders) + b")", re.DOTALL)


def _fenced(token):
    return FENCE + token.encode() + FENCE
