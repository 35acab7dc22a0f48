"""Scores as a Markdown table."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

_WORST_SHOWN = 2


class Line(NamedTuple):
    measure: str
    target: str
    cases: int
    reached: str = "no cases"
    worst: str = ""


def errors_line(measure: str, target: str, errors: Sequence[tuple[float, str]]) -> Line:
    """Each error is predicted over measured, less one, and comes with the name of its case."""
    if not errors:
        return Line(measure, target, 0)
    sizes = [abs(error) for error, _ in errors]
    worst_of_each = {name: error for error, name in sorted(errors, key=lambda each: abs(each[0]))}
    worst = sorted(worst_of_each.items(), key=lambda each: -abs(each[1]))[:_WORST_SHOWN]
    reached = f"{statistics.mean(sizes):.1%} (median {statistics.median(sizes):.1%})"
    return Line(measure, target, len(errors), reached, "; ".join(f"{name} {error:+.0%}" for name, error in worst))


def share_line(measure: str, target: str, outcomes: Sequence[bool]) -> Line:
    if not outcomes:
        return Line(measure, target, 0)
    return Line(measure, target, len(outcomes), f"{statistics.mean(outcomes):.1%} ({sum(outcomes):,})")


def markdown(lines: Sequence[Line]) -> str:
    rows = [[field.capitalize() for field in Line._fields], ["---"] * len(Line._fields), *lines]
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)
