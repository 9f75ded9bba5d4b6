"""Reads the pages of the manual: their headings, links, tables and code blocks."""

import functools
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
_BLOCK = re.compile(r"^(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^(?P=indent)```$", re.M | re.S)


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    lead: str  # the last line of text above it

    @property
    def is_excused(self):
        """Whether a comment above the block says why it cannot be run."""
        return bool(re.fullmatch(r"<!-- not run: .+ -->", self.lead))


class Page:
    def __init__(self, name):
        self.name, self.path = name, ROOT / name
        self.text = self.path.read_text()
        self.prose = _BLOCK.sub("", self.text)

    @functools.cached_property
    def blocks(self):
        return [
            Block(
                found["language"],
                textwrap.dedent(found["code"]),
                self.text[: found.start()].rstrip().rpartition("\n")[2].strip(),
            )
            for found in _BLOCK.finditer(self.text)
        ]

    @property
    def anchors(self):
        """Returns the anchors that GitHub gives the page's headings."""
        headings = re.findall(r"^#+ (.+)", self.prose, re.M)
        return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]

    @property
    def links(self):
        """Returns the targets of the links that lead to other parts of the project."""
        targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", self.prose))
        return [target for target in targets if not target.startswith("https://")]

    def rows(self, heading=None):
        """Returns the cells of the tables' rows, without their headers. `heading` selects one section."""
        text = re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", self.prose, re.M | re.S)[1] if heading else self.prose
        tables = re.findall(r"^\|[-:|]+\|\n((?:\|.*\n)+)", text, re.M)
        return [
            [cell.strip() for cell in re.split(r"(?<!\\)\|", row)[1:-1]]
            for table in tables
            for row in table.splitlines()
        ]


def names_in(cell):
    """Returns the names that a cell has in backticks. A cell in bold heads a group of rows, and has none."""
    return [] if cell.startswith("**") else re.findall(r"`([^`]+)`", cell)


PAGES = [Page("README.md"), *(Page(str(path.relative_to(ROOT))) for path in sorted((ROOT / "docs").rglob("*.md")))]
