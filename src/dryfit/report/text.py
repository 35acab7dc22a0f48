"""A page as text for a terminal. Bold adds nothing that the plain text lacks."""

import textwrap
from collections.abc import Iterator

from dryfit.report.page import Block, Command, Page, Paragraph, Table, legible

WIDTH = 80


def as_text(page: Page, width: int = WIDTH, *, bold: bool = False) -> str:
    return "\n\n".join(
        "\n".join(f"\x1b[1m{line}\x1b[0m" if bold and strong else line for line, strong in _lines(block, width))
        for block in page
    )


def _lines(block: Block, width: int) -> Iterator[tuple[str, bool]]:
    match block:
        case Paragraph(text, bullets, strong):
            yield from ((line, strong) for line in _wrap(text, width))
            yield from ((line, False) for bullet in bullets for line in _wrap(bullet, width, "- "))
        case Table():
            yield from _table_lines(block, width)
            yield from ((line, False) for line in _wrap(block.caption, width))
        case Command(purpose, line):
            yield from ((each, False) for each in _wrap(purpose, width))
            yield f"  {legible(line)}", True


def _wrap(text: str, width: int, bullet: str = "") -> list[str]:
    return textwrap.wrap(
        legible(text),
        width,
        initial_indent=bullet,
        subsequent_indent=" " * len(bullet),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _table_lines(table: Table, width: int) -> Iterator[tuple[str, bool]]:
    rows = [[legible(cell) for cell in row] for row in (table.header, *table.rows)]
    sizes = [max(map(len, column)) for column in zip(*rows, strict=True)]
    gap = "  " if sum(sizes) + 2 * (len(sizes) - 1) <= width else " "
    for number, row in enumerate(rows, start=-1):
        cells = (
            cell.ljust(size) if column in table.text_columns else cell.rjust(size)
            for column, (cell, size) in enumerate(zip(row, sizes, strict=True))
        )
        yield gap.join(cells).rstrip(), number == table.strong_row
        yield from ((line, False) for line in _wrap(table.asides.get(number, ""), width, " " * 4))
