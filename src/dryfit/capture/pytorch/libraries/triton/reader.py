"""Read a kernel's source as one of its programs would run it, with tiles in place of data."""

import ast
import builtins
import functools
import inspect
import operator
import textwrap
from collections import ChainMap
from collections.abc import Callable
from typing import Any

from dryfit.capture.pytorch.libraries.triton import language
from dryfit.capture.pytorch.libraries.triton.language import Effects
from dryfit.capture.pytorch.libraries.triton.tiles import UNKNOWN, Tile, combine, either

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow, ast.USub: operator.neg,
    ast.LShift: operator.lshift, ast.RShift: operator.rshift, ast.BitAnd: operator.and_, ast.BitOr: operator.or_,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt,
    ast.GtE: operator.ge, ast.Not: operator.not_, ast.And: lambda *values: all(values),
    ast.Or: lambda *values: any(values),
}  # fmt: skip
_BUILTINS: dict[str, Callable[..., Any]] = {"min": min, "max": max, "int": int, "float": float, "len": len}


def constant(value: Any) -> Any:
    return value.value if type(value).__name__ == "constexpr" else value


def read(function: Callable[..., Any], arguments: dict[str, Any], effects: Effects) -> Any:
    """Add what the function does to `effects`, and return its result."""
    body, closure = _source(function)
    program = _Program(ChainMap(dict(arguments), closure, function.__globals__, vars(builtins)), effects)
    program.run(body)
    return program.result


def arguments_of(function: Callable[..., Any], args: Any, options: dict[str, Any]) -> dict[str, Any]:
    """By name, with defaults. A launch also takes options that are not the function's, such as `num_warps`."""
    parameters = _parameters(function)
    defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
    given = defaults | dict(zip(parameters, args, strict=False)) | options
    return {name: constant(value) for name, value in given.items()}


@functools.cache
def _parameters(function: Callable[..., Any]) -> Any:
    return inspect.signature(function).parameters


@functools.cache
def _source(function: Callable[..., Any]) -> tuple[list[ast.stmt], dict[str, Any]]:
    definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    return definition.body, dict(inspect.getclosurevars(function).nonlocals)


class _Program:
    def __init__(self, names: ChainMap[str, Any], effects: Effects) -> None:
        self._names, self._effects = names, effects
        self.result: Any = None

    def run(self, body: list[ast.stmt]) -> bool:
        """True if it returned for certain."""
        return any(map(self._execute, body))

    def _execute(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self._value(value))
            case ast.AugAssign(target, sign, value):
                self._assign(target, self._apply(sign, target, value))
            case ast.Expr(value):
                self._value(value)
            case ast.Return(value):
                self.result = value and self._value(value)
                return True
            case ast.If(test, body, other):
                return self._branch(self._value(test), body, other)
            case ast.For(target, ast.Call(callee, bounds), body) if _last_name(callee) in language.LOOPS:
                self._loop(body, language.trips(list(map(self._value, bounds))), target)
            case ast.For(body=body) | ast.While(body=body):
                self._loop(body, None, getattr(statement, "target", None))
            case ast.With(body=body):
                return self.run(body)
        return False

    def _assign(self, target: ast.expr | None, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._names[target.id] = value
        elif isinstance(target, ast.Tuple):
            for at, member in enumerate(target.elts):
                self._assign(member, value[at] if isinstance(value, tuple) and at < len(value) else UNKNOWN)

    def _branch(self, condition: Any, body: list[ast.stmt], other: list[ast.stmt]) -> bool:
        """Where data decides, both sides' loads and stores count, and the larger side's products."""
        if not isinstance(condition, Tile):
            return self.run(body if condition else other)
        names, effects = self._names, self._effects
        names_before, work_before = dict(names.maps[0]), effects.multiply_adds
        returned = self.run(body)
        first_names, first_work = names.maps[0], effects.multiply_adds
        names.maps[0], effects.multiply_adds = names_before, work_before
        returned &= self.run(other)
        names.update({name: either(value, names.maps[0].get(name, value)) for name, value in first_names.items()})
        effects.multiply_adds = max(first_work, effects.multiply_adds)
        return returned

    def _loop(self, body: list[ast.stmt], trips: tuple[float, Tile] | None, target: ast.expr | None) -> None:
        effects = self._effects
        outer = effects.repeats, effects.repeats_are_known
        count, counter = trips or (1, UNKNOWN)
        effects.repeats *= count
        effects.repeats_are_known &= trips is not None
        self._assign(target, counter)
        self.run(body)
        effects.repeats, effects.repeats_are_known = outer

    def _value(self, node: ast.expr | None) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return constant(self._names.get(name, UNKNOWN))
            case ast.Tuple(members) | ast.List(members):
                return tuple(map(self._value, members))
            case ast.Attribute(owner, name):
                return _attribute(self._value(owner), name)
            case ast.Subscript(owner, index):
                whole, part = self._value(owner), self._value(index)
                return whole.indexed(part) if isinstance(whole, Tile) else combine(operator.getitem, [whole, part])
            case ast.Compare(left, [ast.Is() | ast.IsNot() as sign], [right]):
                return (self._value(left) is self._value(right)) == isinstance(sign, ast.Is)
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                return self._apply(sign, left, right)
            case ast.UnaryOp(unary, operand):
                return self._apply(unary, operand)
            case ast.BoolOp(logical, operands):
                return self._apply(logical, *operands)
            case ast.IfExp(test, chosen, other):
                if isinstance(condition := self._value(test), Tile):
                    return either(self._value(chosen), self._value(other))
                return self._value(chosen if condition else other)
            case ast.Call():
                return self._call(node)
        return UNKNOWN

    def _apply(self, sign: ast.AST, *operands: ast.expr) -> Any:
        return combine(_OPERATORS.get(type(sign)), list(map(self._value, operands)))

    def _call(self, call: ast.Call) -> Any:
        args, name = list(map(self._value, call.args)), _last_name(call.func)
        options = {keyword.arg: self._value(keyword.value) for keyword in call.keywords if keyword.arg}
        if isinstance(call.func, ast.Attribute):
            owner = self._value(call.func.value)
            if isinstance(owner, Tile):
                return self._effects.call(name, [owner, *args], options)
            callee = _attribute(owner, name)
        elif name in _BUILTINS:
            return combine(_BUILTINS[name], args)
        else:
            callee = self._value(call.func)
        helper = getattr(callee, "fn", None)
        if inspect.isfunction(helper) and not helper.__module__.startswith("triton."):
            return read(helper, arguments_of(helper, args, options), self._effects)
        return self._effects.call(name, args, options)


def _last_name(callee: ast.expr) -> str:
    return callee.attr if isinstance(callee, ast.Attribute) else getattr(callee, "id", "")


def _attribute(owner: Any, name: str) -> Any:
    if not isinstance(owner, Tile):
        return owner if name == "value" else constant(getattr(owner, name, UNKNOWN))
    return {"T": owner.reshaped(owner.shape[::-1]), "shape": owner.shape}.get(name, UNKNOWN)
