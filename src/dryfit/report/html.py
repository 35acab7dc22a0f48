"""A page as an HTML fragment for a notebook, which supplies the style."""

import html
from collections.abc import Sequence

from dryfit.report.page import Block, Command, Page, Paragraph, Table, legible


def as_html(page: Page) -> str:
    # The classes keep MathJax from reading two prices as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(_block, page))}</div>'


def _block(block: Block) -> str:
    match block:
        case Paragraph(text, bullets, strong):
            items = "".join(f"<li>{_escaped(bullet)}</li>" for bullet in bullets)
            return f"<p>{_escaped(text, strong)}</p>" + (f"<ul>{items}</ul>" if items else "")
        case Table(header, rows, _, strong_row, caption):
            body = "".join(
                _row(block, "td", row, number == strong_row) + _aside(block, number) for number, row in enumerate(rows)
            )
            head = _row(block, "th", header, strong=False)
            return f"<table><thead>{head}</thead><tbody>{body}</tbody></table><p>{_escaped(caption)}</p>"
        case Command(purpose, line):
            return f"<p>{_escaped(purpose)}</p><pre>{_escaped(line)}</pre>"


def _row(table: Table, tag: str, row: Sequence[str], strong: bool) -> str:
    sides = ("left" if column in table.text_columns else "right" for column in range(len(row)))
    cells = (
        f'<{tag} style="text-align:{side}">{_escaped(cell, strong)}</{tag}>'
        for side, cell in zip(sides, row, strict=True)
    )
    return f"<tr>{''.join(cells)}</tr>"


def _aside(table: Table, number: int) -> str:
    if number not in table.asides:
        return ""
    return f'<tr><td colspan="{len(table.header)}" style="text-align:left">{_escaped(table.asides[number])}</td></tr>'


def _escaped(text: str, strong: bool = False) -> str:
    escaped = html.escape(legible(text))
    return f"<strong>{escaped}</strong>" if strong else escaped
