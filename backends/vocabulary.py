"""Questions about a model's vocabulary, asked through /tokenize and /detokenize."""

from collections.abc import Iterable

from backends.errors import EngineError
from backends.tokenizer import Tokenizer
from middleware.formats import Format

_NEIGHBOURS = 256


async def find_lead(tokenizer: Tokenizer) -> tuple[tuple[int, ...], str] | None:
    """None if the engine lacks the two routes."""
    try:
        ids = await tokenizer.encode("a")
        return tuple(ids), await tokenizer.decode(ids)
    except EngineError as error:
        if error.status not in (404, 405, 501):
            raise
        return None


async def find_tags(tokenizer: Tokenizer, format: Format) -> dict[str, int]:
    """The ids of the format's tags that are single tokens."""
    found = {}
    for tag in format.tags:
        ids = await tokenizer.encode(tag)
        if len(ids) == 1 and await tokenizer.decode(ids) == tag:
            found[tag] = ids[0]
    return found


async def find_special(tokenizer: Tokenizer, seen: Iterable[int]) -> frozenset[str]:
    """No route lists special tokens, but vocabularies keep them together: look around those in `seen`."""
    known = await _special_among(tokenizer, set(seen))
    near = {token + step for token in known for step in range(-_NEIGHBOURS, _NEIGHBOURS)}
    try:
        known |= await _special_among(tokenizer, {token for token in near if token >= 0})
    except EngineError as error:  # some tokenizers refuse an id past their end
        if error.status in (401, 403):
            raise
    return frozenset(known.values())


async def _special_among(tokenizer: Tokenizer, ids: set[int]) -> dict[int, str]:
    runs = [[token] for token in ids]
    kept = await tokenizer.decode_each(runs)
    skipped = await tokenizer.decode_each(runs, skip_special=True)
    return {
        run[0]: text.strip() for run, text, rest in zip(runs, kept, skipped, strict=True) if text.strip() and not rest
    }
