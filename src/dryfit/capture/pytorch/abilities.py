"""Tell a script about its GPU, and notice when it acts on the answer.

The answers are numbers and strings that remember how they were derived. Printing one changes nothing.
Comparing it rules out every GPU for which the comparison would have gone the other way.
"""

import linecache
import operator
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

from dryfit.records.workload import GpuView, Validity
from dryfit.script.sources import user_location

_WHAT = {"name": "name", "capability": "compute capability", "memory_bytes": "memory"}
# Callers that look at the GPU only to word a warning, to set up a compiler that will not run, or to tune a launch.
_INDIFFERENT = re.compile(r"torch\.|lightning.*\.accelerators\.cuda|liger_kernel\.utils")
_REPORTS = re.compile(r"\b(print|log\w*|info|debug|write)\(")


class Abilities:
    def __init__(self, shown: GpuView, others: Sequence[GpuView]) -> None:
        self.shown = shown
        self._alike = {axis: {getattr(gpu, axis) for gpu in (shown, *others)} for axis in _WHAT}
        self._narrowed: set[str] = set()
        self._reasons: dict[str, None] = {}
        self._script_branched = False

    def watched(self, axis: str, derive: Callable[[Any], Any] = lambda value: value) -> Any:
        value = derive(getattr(self.shown, axis))
        if isinstance(value, list):
            return [self.watched(axis, lambda each, at=at: derive(each)[at]) for at in range(len(value))]  # type: ignore[misc]
        watched = _WATCHED_TYPES[type(value)](value)
        watched.origin = (self, axis, derive)
        return watched

    def observe(self, axis: str, derive: Callable[[Any], Any]) -> Any:
        """The answer on the GPU shown, which from here on stands only for GPUs that answer alike."""
        if _INDIFFERENT.match(_asking_frame().f_globals.get("__name__", "")):
            return derive(getattr(self.shown, axis))
        return self.branch(axis, derive, f"the script depends on the GPU's {_WHAT[axis]}")

    def branch(self, axis: str, derive: Callable[[Any], Any], reason: str) -> Any:
        """Like `observe`, whoever asks. GPUs that answer otherwise are worth a dry run of their own."""
        self._script_branched |= self._narrow(axis, derive, reason)
        return derive(getattr(self.shown, axis))

    def kernel_needs(self, least: tuple[int, int], reason: str) -> bool:
        """Like `observe`, for a choice of kernel that is not the script's own."""
        self._narrow("capability", lambda capability: capability >= least, reason)
        return self.shown.capability >= least

    def validity(self) -> Validity:
        alike = {axis: tuple(sorted(self._alike[axis])) for axis in self._narrowed}
        sizes = alike.get("memory_bytes")
        return Validity(
            names=alike.get("name"),
            capabilities=alike.get("capability"),
            memory_bytes=(sizes[0], sizes[-1]) if sizes else None,
            reasons=tuple(self._reasons),
            script_branched=self._script_branched,
        )

    def _narrow(self, axis: str, derive: Callable[[Any], Any], reason: str) -> bool:
        def answer(value: Any) -> Any:
            try:
                return derive(value)
            except (ArithmeticError, LookupError, ValueError):
                return None

        expected = answer(getattr(self.shown, axis))
        alike = {value for value in self._alike[axis] if answer(value) == expected}
        if alike == self._alike[axis]:
            return False
        self._alike[axis] = alike
        self._narrowed.add(axis)
        self._reasons[f"{user_location()} {reason}"] = None
        return True


def _asking_frame() -> Any:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("dryfit."):
        frame = frame.f_back
    return frame


def _plain(value: Any) -> Any:
    if not hasattr(value, "origin"):
        return value
    abilities, axis, derive = value.origin
    return abilities.observe(axis, derive)


def _method(function: Callable[..., Any], decides: bool) -> Callable[..., Any]:
    def method(self: Any, *args: Any) -> Any:
        abilities, axis, derive = self.origin
        operands = [_plain(arg) for arg in args]

        def derived(value: Any) -> Any:
            return function(derive(value), *operands)

        result = derived(getattr(abilities.shown, axis))
        if decides or type(result) not in (*_WATCHED_TYPES, list):
            return abilities.observe(axis, derived)
        # C code takes an integer without asking it anything, so a computed one, such as a batch size, counts
        # as acted on unless it is only being reported.
        frame = _asking_frame()
        reported = _REPORTS.search(linecache.getline(frame.f_code.co_filename, frame.f_lineno))
        if isinstance(result, int) and function is not operator.getitem and not reported:
            return abilities.observe(axis, derived)
        return abilities.watched(axis, derived)

    return method


def _watched_type(base: type, deciding: dict[str, Any], deriving: dict[str, Any]) -> type:
    comparisons = {f"__{name}__": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
    members: dict[str, Any] = {name: _method(function, True) for name, function in (comparisons | deciding).items()}
    members |= {name: _method(function, False) for name, function in deriving.items()}
    members["__hash__"] = _method(hash, True)
    members["__reduce__"] = lambda self: (
        base,
        (self.origin[2](getattr(self.origin[0].shown, self.origin[1])),),
    )
    if base is tuple:
        members["__iter__"] = lambda self: (self[at] for at in range(len(self)))
    return type(base.__name__, (base,), members)


def _arithmetic() -> dict[str, Any]:
    methods: dict[str, Any] = {"__round__": round}
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod"):
        function = getattr(operator, name)
        methods[f"__{name}__"] = function
        methods[f"__r{name}__"] = lambda right, left, function=function: function(left, right)
    return methods


_WATCHED_TYPES: dict[type, type] = {
    int: _watched_type(int, {}, _arithmetic() | {"__rshift__": operator.rshift}),
    float: _watched_type(float, {"__int__": int}, _arithmetic()),
    tuple: _watched_type(tuple, {"__contains__": operator.contains}, {"__getitem__": operator.getitem}),
    str: _watched_type(
        str,
        {"__contains__": operator.contains} | {name: getattr(str, name) for name in ("startswith", "endswith", "find")},
        {name: getattr(str, name) for name in ("lower", "upper", "strip", "replace", "split")},
    ),
}
