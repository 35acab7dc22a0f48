"""A page: what a report says, before it becomes text or HTML. All its strings are plain text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Paragraph:
    text: str
    bullets: Sequence[str] = ()
    strong: bool = False


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: frozenset[int]
    """These align left, and figures right."""
    strong_row: int | None = None
    caption: str = ""
    asides: Mapping[int, str] = field(default_factory=dict)
    """Words that go under a row, across all columns."""


@dataclass(frozen=True)
class Command:
    """Never wrapped, so that it can be pasted."""

    purpose: str
    line: str


Block = Paragraph | Table | Command
Page = Sequence[Block]


def first(items: Sequence[str], most: int | None) -> Sequence[str]:
    if most is None or len(items) <= most + 1:
        return items
    return [*items[:most], f"and {len(items) - most} more (--all or --json lists them)"]


def legible(text: str) -> str:
    """Users' text with its control characters spelt out, so that none reaches a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
