"""Keeps the large values of a request as encoded JSON, so that a prompt is held about once.

Parsed JSON takes several times the room: one emoji makes Python store a whole string at four bytes a character. A
request also has many versions of its conversation, such as the client's, one with thinking restored, and one for each
leg. Here each version is a list of pieces, and equal pieces are stored once.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, TypeVar

import orjson

T = TypeVar("T")

PIECE = 32 << 10  # the most bytes of structure, or characters of a string, in one piece
_LARGE = 4 << 10
_MAX_COPIED = 1 << 20
_LONG_TEXT = 256  # a string of this length gets pieces of its own
_SHORT_TEXT, _ONE_IN = 16, 128  # so do a few shorter ones, after which versions that differ are cut alike again
_HOLE = b"\0"  # JSON text never holds this byte
_FRAGMENT = orjson.Fragment(_HOLE)


class Packed:
    """Stands for a JSON value that is kept as the pieces of its text. It is parsed when `value` is read."""

    __slots__ = ("_facts", "_packer", "pieces")

    def __init__(self, pieces: Sequence[bytes], packer: "Packer | None" = None) -> None:
        self.pieces = pieces
        self._packer = packer
        self._facts: dict[object, Any] = {}

    @property
    def size(self) -> int:
        return sum(map(len, self.pieces))

    @property
    def value(self) -> Any:
        """The parsed value, which must not be changed, nor kept while the request waits."""
        if self._packer is None:
            return orjson.loads(b"".join(self.pieces))
        if (value := self._packer.recent.get(self)) is None:
            self._packer.recent.keep(self._packer, self, value := orjson.loads(b"".join(self.pieces)))
        return value

    def fact(self, question: Callable[[Any], T]) -> T:
        """Returns what a function makes of the value, and remembers that so as not to parse the value again."""
        if question not in self._facts:
            self._facts[question] = question(self.value)
        answer: T = self._facts[question]
        return answer

    def blocks(self) -> Iterator[bytes | memoryview]:
        """Gives the text in blocks of a size that suits a socket. Only short pieces are copied, to join them."""
        short = bytearray()
        for piece in self.pieces:
            if len(piece) < PIECE // 2:
                short += piece
                if len(short) < PIECE:
                    continue
                piece = b""
            if short:
                yield bytes(short)
                short.clear()
            for start in range(0, len(piece), 4 * PIECE):
                yield memoryview(piece)[start : start + 4 * PIECE]
        if short:
            yield bytes(short)


class Recent:
    """Keeps the parsed values of one request at a time, until its task next waits. A worker has one of these."""

    def __init__(self, call_soon: Callable[[Callable[[], None]], object]) -> None:
        self._call_soon = call_soon
        self._owner: Packer | None = None
        self._values: dict[Packed, Any] = {}
        # The pieces of each long string in those values, by its `id`. The string is kept so that its `id` stays valid.
        self.texts: dict[int, tuple[str, list[bytes]]] = {}

    def get(self, packed: Packed) -> Any:
        return self._values.get(packed)

    def keep(self, owner: "Packer", packed: Packed, value: object) -> None:
        self.give_to(owner)
        self._values[packed] = value

    def give_to(self, owner: "Packer") -> None:
        """Drops all that is kept for any other request."""
        if self._owner is None:
            self._call_soon(self._clear)
        if self._owner is not owner:
            self._owner, self._values, self.texts = owner, {}, {}

    def _clear(self) -> None:
        self._owner, self._values, self.texts = None, {}, {}


class Packer:
    """Packs the values of one request, and holds each distinct piece of them once."""

    def __init__(self, recent: Recent) -> None:
        self.recent = recent
        self.size = 0  # the bytes of all the pieces
        self._pieces: dict[bytes, bytes] = {}

    def pack(self, value: object, earlier: object = None) -> Packed:
        """Returns a value packed. `earlier` may be a packed version of it, which is used again if nothing differs."""
        if isinstance(value, Packed):
            return value
        if isinstance(earlier, Packed) and self.recent.get(earlier) == value:
            return earlier
        self.recent.give_to(self)
        taken_out: list[Sequence[bytes]] = []
        structure = to_tight_json(self._with_holes(value, taken_out))
        pieces: list[bytes] = []
        for between, filling in zip(structure.split(_HOLE), [*taken_out, ()], strict=True):
            for at in range(0, len(between), PIECE):
                pieces.append(self._shared(between[at : at + PIECE]))
            pieces += filling
        self.recent.keep(self, packed := Packed(pieces, self), value)
        return packed

    def pack_large(self, fields: dict[str, Any], but: Container[str] = ()) -> dict[str, Any]:
        """Returns some fields with each large value packed, `but` for those that are named."""
        return {name: self.pack(v) if name not in but and _is_large(v) else v for name, v in fields.items()}

    def _with_holes(self, value: object, taken_out: list[Sequence[bytes]]) -> object:
        """Returns a copy of a value with a hole for each thing that has pieces of its own, which go to `taken_out`."""
        if isinstance(value, str):
            if len(value) < _SHORT_TEXT or (len(value) < _LONG_TEXT and hash(value) % _ONE_IN):
                return value
            taken_out.append(self._pieces_of(value))
        elif isinstance(value, dict):
            return {name: self._with_holes(each, taken_out) for name, each in value.items()}
        elif isinstance(value, list):
            return [self._with_holes(each, taken_out) for each in value]
        elif isinstance(value, Packed):
            taken_out.append(value.pieces)
        else:
            return value
        return _FRAGMENT

    def _pieces_of(self, text: str) -> list[bytes]:
        """Returns the pieces of a string. Most strings of one version are in the next too, and are encoded once."""
        if known := self.recent.texts.get(id(text)):
            return known[1]
        pieces = [b'"']
        for at in range(0, len(text), PIECE):
            pieces.append(self._shared(orjson.dumps(text[at : at + PIECE])[1:-1]))
        pieces.append(b'"')
        self.recent.texts[id(text)] = text, pieces
        return pieces

    def _shared(self, piece: bytes) -> bytes:
        if (known := self._pieces.get(piece)) is None:
            known = self._pieces[piece] = piece
            self.size += len(piece)
        return known


def unpacked(value: Any) -> Any:
    """Returns a value parsed, whether or not it is packed."""
    return value.value if isinstance(value, Packed) else value


def fact_of(value: Any, question: Callable[[Any], T]) -> T:
    """Returns what a function makes of a value, whether or not that is packed."""
    return value.fact(question) if isinstance(value, Packed) else question(value)


def encoded(value: object) -> orjson.Fragment:
    """Returns a value that is only to be written out, as its text. A logprob then takes a sixth of the room."""
    return orjson.Fragment(to_tight_json(value))


def to_tight_json(value: object) -> bytes:
    """Returns JSON text that is fit to be kept. orjson's own has spare room behind it, of several KiB at the least."""
    return bytes(memoryview(orjson.dumps(value)))


def to_json(value: object, option: int | None = None) -> bytes:
    """Returns the JSON text of a value, parts of which may be packed."""
    return orjson.dumps(value, _as_fragment, option)


def to_pieces(value: object) -> bytes | Packed:
    """Returns the JSON text of a value as `to_json` does, but with no copy of the parts that are packed."""
    parts: list[Packed] = []

    def take_out(part: Packed) -> orjson.Fragment:
        parts.append(part)
        return _FRAGMENT

    structure = orjson.dumps(value, take_out)
    if not parts:
        return structure
    first, *others = structure.split(_HOLE)
    pairs = zip(parts, others, strict=True)
    return Packed([first, *(piece for part, after in pairs for piece in (*part.pieces, after))])


def count_containers(text: bytes) -> int:
    """Returns a number that the arrays and objects in some JSON do not exceed."""
    return _count(b"[", text) + _count(b"{", text)


def count_commas(text: bytes) -> int:
    return _count(b",", text)


def parsed_size(text: bytes, values: int | None = None) -> int:
    """Estimates the bytes that some JSON takes once it is parsed. `values` counts its commas and containers."""
    values = count_containers(text) + count_commas(text) if values is None else values
    widest = 1 if text.isascii() and b"\\u" not in text else 5  # a wide string keeps its UTF-8 too
    return len(text) * widest + 100 * values


def _count(byte: bytes, text: bytes) -> int:
    """Counts a byte. On prose, `replace` finds it several times as fast as `count` does, but it makes a copy."""
    return len(text) - len(text.replace(byte, b"")) if len(text) < _MAX_COPIED else text.count(byte)


def _is_large(value: object) -> bool:
    return len(value if isinstance(value, str) else orjson.dumps(value, lambda _: None)) > _LARGE


def _as_fragment(part: Packed) -> orjson.Fragment:
    return orjson.Fragment(b"".join(part.pieces))
