"""Learns about a model's vocabulary through /tokenize and /detokenize."""

import asyncio
import hashlib
from collections.abc import Iterable, Mapping, Sequence

from backends.errors import unless_hidden, unless_refused
from backends.tokenizer import Tokenizer

_NEIGHBOURS = 256
_SAMPLE = "The quick brown fox; 12345.678\n\n\tdef f(x): return x**2  # naïve 你好, мир 🦜"
_CONTROL_IDS = 128


async def find_lead(tokenizer: Tokenizer) -> tuple[tuple[int, ...], str] | None:
    """Returns the ids and text of a short word for `Tokenizer.lead`, or None if the two routes do not work."""

    async def round_trip() -> tuple[tuple[int, ...], str]:
        ids = await tokenizer.encode("a")
        return tuple(ids), await tokenizer.decode(ids)

    return await unless_hidden(round_trip)


async def find_tags(
    tokenizer: Tokenizer, tags: Sequence[str], hints: Mapping[str, int] | None = None, seen: Iterable[int] = ()
) -> dict[str, int]:
    """Returns the ids of those tags that are single tokens.

    Some tokenizers never encode a control token's name as that token. Such a token is sought at the id that `hints`
    suggests, among the ids that were `seen`, and at the start of the vocabulary.
    """
    candidates = sorted({*seen, *range(_CONTROL_IDS)})
    candidates_text = await _decode_or_nothing(tokenizer, candidates)

    async def find(tag: str) -> int | None:
        ids = await tokenizer.encode(tag)
        if len(ids) == 1 and await tokenizer.decode(ids) == tag:
            return ids[0]
        if hints and tag in hints and await _decode_or_nothing(tokenizer, [hints[tag]]) == tag:
            return hints[tag]
        return await _search(tokenizer, tag, candidates) if tag in candidates_text else None

    found = await asyncio.gather(*map(find, tags))
    return {tag: token for tag, token in zip(tags, found, strict=True) if token is not None}


async def _search(tokenizer: Tokenizer, tag: str, ids: list[int]) -> int | None:
    """Returns the one of `ids` that decodes to the tag, or None. It searches by halving the list."""
    text = await tokenizer.decode(ids)
    if len(ids) == 1 or tag not in text:
        return ids[0] if text == tag else None
    found = await _search(tokenizer, tag, ids[: len(ids) // 2])
    return found if found is not None else await _search(tokenizer, tag, ids[len(ids) // 2 :])


async def _decode_or_nothing(tokenizer: Tokenizer, ids: list[int]) -> str:
    """Returns the text of the ids, or an empty string if the engine refuses them.

    Some tokenizers refuse an id past the end of their vocabulary.
    """
    return await unless_refused(lambda: tokenizer.decode(ids)) or ""


async def find_special(tokenizer: Tokenizer, seen: Iterable[int]) -> frozenset[str]:
    """Returns the text of the special tokens that are among the `seen` ids or near them.

    No route lists special tokens, but vocabularies keep them together.
    """
    known = await _special_among(tokenizer, set(seen))
    near = {token + step for token in known for step in range(-_NEIGHBOURS, _NEIGHBOURS)}
    known |= await unless_refused(lambda: _special_among(tokenizer, {token for token in near if token >= 0})) or {}
    return frozenset(known.values())


async def _special_among(tokenizer: Tokenizer, ids: set[int]) -> dict[int, str]:
    """Returns the special tokens among `ids`, which are those whose text vanishes with `skip_special_tokens`."""
    runs = [[token] for token in ids]
    kept = await tokenizer.decode_each(runs)
    skipped = await tokenizer.decode_each(runs, skip_special=True)
    return {
        run[0]: text.strip() for run, text, rest in zip(runs, kept, skipped, strict=True) if text.strip() and not rest
    }


async def fingerprint(tokenizer: Tokenizer, tags: Mapping[str, int]) -> str:
    """Returns a digest of how the tokenizer encodes a sample text and the tags.

    Token ids are moved only between backends that have the same fingerprint.
    """
    ids = await tokenizer.encode(_SAMPLE)
    return hashlib.sha256(repr((ids, sorted(tags.items()))).encode()).hexdigest()[:16]
