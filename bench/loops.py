"""Scores the loop rule on recorded thoughts: `python -m bench.loops FOLDER`.

The folder has `.jsonl` or `.jsonl.gz` files. Each line is one thought, as an object with `text` and any `label`.
"""

import gzip
import json
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import click

from middleware.output.loops import INTERVAL, WINDOW, LoopWatch, compressed_share


def read_thoughts(folder: Path) -> Iterator[tuple[str, bytes]]:
    """Yields the label and the text of each thought."""
    for path in sorted([*folder.glob("*.jsonl"), *folder.glob("*.jsonl.gz")]):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as lines:
            for thought in map(json.loads, filter(bytes.strip, lines)):
                yield thought.get("label", "unlabelled"), thought["text"].encode(errors="replace")


def cut_at(text: bytes) -> int | None:
    """Returns the byte at which the proxy's own watch sees a loop in a thought, if it does."""
    watch = LoopWatch(thought := bytearray())
    for start in range(0, len(text), INTERVAL):
        thought += text[start : start + INTERVAL]
        if watch.sees_loop:
            return len(thought)
    return None


def lowest_share(text: bytes) -> float:
    return min((compressed_share(text, end) for end in range(WINDOW, len(text) + 1, INTERVAL)), default=1)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(folder: Path) -> None:
    labelled: defaultdict[str, list[bytes]] = defaultdict(list)
    for label, text in read_thoughts(folder):
        labelled[label].append(text)
    if not labelled:
        raise click.UsageError(f"{folder} has no thoughts in .jsonl or .jsonl.gz files.")
    click.echo("| Label | Thoughts | Cut | KiB | KiB after the cuts | Lowest window not cut | CPU µs a KiB |")
    click.echo("|---|--:|--:|--:|--:|--:|--:|")
    for label, texts in sorted(labelled.items()):
        began = time.process_time()
        cuts = [(text, cut_at(text)) for text in texts]
        seconds, size = time.process_time() - began, sum(map(len, texts)) / 1024
        tails = [len(text) - at for text, at in cuts if at]
        lowest = min((lowest_share(text) for text, at in cuts if not at), default=1)
        cells = label, len(texts), len(tails), round(size), round(sum(tails) / 1024)
        rest = f"{lowest:.1%}" if lowest < 1 else "none", round(seconds * 1e6 / (size or 1))
        click.echo(f"| {' | '.join(map(str, (*cells, *rest)))} |")


if __name__ == "__main__":
    main()
