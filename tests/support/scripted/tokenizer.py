"""A toy byte-level tokenizer."""

import functools
import re
import zlib

BOUNDARY = "\0"
_PIECE = re.compile(r" ?[A-Za-z]+|[0-9]| ?[!-/:-@\[-`{-~]+|\n+| ?[^\x00-\x7f]|.", re.S)

# Ordinary pieces get ids from 1,000 to 99,999. The table is shared, so that one engine can
# continue from the ids of another.
_IDS, _PIECES = {}, {}


def _intern(piece):
    if piece not in _IDS:
        token = 1000 + zlib.crc32(piece) % 99_000
        while token in _PIECES:
            token = 1000 + (token + 1) % 99_000
        _IDS[piece], _PIECES[token] = token, piece
    return _IDS[piece]


@functools.cache
def _ids_of(piece):
    """Returns the ids of one piece of ordinary text. Up to two last bytes of a wide character get ids of their own."""
    data = piece.encode(errors="surrogateescape")
    loose = min(len(data.lstrip(b" ")) - 1, 2) if not piece.isascii() else 0
    head = len(data) - loose
    return _intern(data[:head]), *(_intern(bytes([byte])) for byte in data[head:])


@functools.cache
def _any_of(names):
    """Returns a pattern that captures any of the names, and prefers the longest."""
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
    return re.compile(f"({pattern})")


class Tokenizer:
    """Each group of names is a sequence, or a dict that gives the ids.

    Other names are numbered from 0: special, added, unreachable. Unreachable ones are special, and
    only a template or a reply can produce them.
    """

    def __init__(
        self,
        added=("<think>", "</think>", "<tool_call>", "</tool_call>"),
        special=("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
        unreachable=(),
    ):
        self.ids, self.names = {}, {}
        self.special, self.unreachable = {*special, *unreachable}, set(unreachable)
        groups = (special, added, unreachable)
        for group in sorted(groups, key=lambda group: not isinstance(group, dict)):
            for name in group:
                self.add(name, group[name] if isinstance(group, dict) else None)

    def add(self, name, token=None, special=False):
        if name not in self.ids:
            if token is None:
                token = min(set(range(len(self.names) + 1)) - set(self.names))
            self.ids[name], self.names[token] = token, name
            if special:
                self.special.add(name)
        return self.ids[name]

    def encode(self, text, control=False):
        """With `control`, unreachable names get their ids too."""
        names = [name for name in self.ids if control or name not in self.unreachable]
        ids = []
        for position, part in enumerate(_any_of(tuple(names)).split(text)):
            ids += [self.ids[part]] if position % 2 else self.ordinary(part)
        return ids

    def script(self, text):
        """Encode a reply, in which NUL forces a token boundary."""
        return [token for part in text.split(BOUNDARY) for token in self.encode(part, control=True)]

    def ordinary(self, text):
        return [token for piece in _PIECE.findall(text) for token in _ids_of(piece)]

    def piece(self, token, skip_special=False):
        if (name := self.names.get(token)) is not None:
            return b"" if skip_special and name in self.special else name.encode()
        return _PIECES.get(token, b"")

    def decode(self, ids, skip_special=False, errors="replace"):
        return b"".join([self.piece(token, skip_special) for token in ids]).decode(errors=errors)
