"""Looks up the thinking of earlier turns, under each of their names in order."""

from collections import Counter

from middleware.request.naming import Name, Turn
from state.store import Miss, Store


async def recall(store: Store, scope: str, turns: list[Turn], *, trusted: bool) -> list[str | Miss]:
    """Returns each turn's thinking. A second batch is fetched only for turns that their best name did not find."""
    found = await store.recall(scope, [turn.best_name().key for turn in turns])
    missing = [at for at, thought in enumerate(found) if thought is Miss.ABSENT]
    if not missing:
        return found
    names = [turn.other_names(trusted=trusted) for turn in turns]
    keys = list({name.key for at in missing for name in names[at]})
    records = dict(zip(keys, await store.recall(scope, keys), strict=True))
    bearers = Counter(name.key for each in names for name in each)
    for at in missing:
        found[at] = _first_known(names[at], records, bearers)
    return found


def _first_known(names: list[Name], records: dict[str, str | Miss], bearers: Counter[str]) -> str | Miss:
    for name in names:
        record = records[name.key]
        if record is Miss.ABSENT:
            continue
        # If two turns of this conversation share the name, the record could be either's.
        if isinstance(record, Miss) or bearers[name.key] > 1:
            return Miss.AMBIGUOUS
        if thought := name.thought_in(record):
            return thought
    return Miss.ABSENT
