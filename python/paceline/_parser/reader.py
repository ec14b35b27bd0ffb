"""Building what a text describes, from a fixed set of names."""

import ast
import contextlib
import functools
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from paceline import _core, recipes
from paceline._core import MAX_WINDOW, Controller, LastK, Rule, Schedule, Trend
from paceline._parser.screening import innermost_first, place_of, screened
from paceline._support.arguments import Computed

_BLOCKS = ("chain", "constant", "log", "maximum", "minimum", "piecewise", "repeat", "sgdr", "step")
SCHEDULE_NAMES: dict[str, Any] = {
    **{name: getattr(_core, name) for name in _BLOCKS},
    **{name: getattr(recipes, name) for name in recipes.__all__},
}
PLAN_NAMES = SCHEDULE_NAMES | {
    name: getattr(_core, name) for name in _core.__all__ if name != "Event"
}
RUN_NAMES = ("total", "epoch", "lr", "warmup")  # Where `warmup` is called, it is the recipe.

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}

Names = Mapping[str, Callable[[], float]]  # Each is asked for its value only if the text uses it.


class _PlacedError(ValueError):
    """One whose message already says where."""


def read(text: str, names: Names, *, as_plan: bool) -> Any:
    """A Schedule, or with `as_plan` perhaps a Controller. Whatever is wrong raises ValueError."""
    with _reading("plan" if as_plan else "schedule"):
        value = _Reader(names, as_plan).read(text)
        return value if isinstance(value, Schedule | Controller) else _core.constant(_number(value))


def read_rules(text: str, names: Names) -> list[Rule]:
    """One rule, or several with commas between them."""
    with _reading("rules"):
        value = _Reader(names, True).read(text)
        rules = value if isinstance(value, list) else [value]
        if wrong := [type(each).__name__ for each in rules if not isinstance(each, Rule)]:
            raise ValueError(f"expected Rule(detector, action), got {wrong[0]}")
        return rules


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (RecursionError, MemoryError):
        raise ValueError(f"cannot read the {what}: it is nested too deeply") from None
    except (ValueError, TypeError) as error:
        reason = str(error).replace("\n", " ")
        raise ValueError(f"cannot read the {what}: {reason}") from None


def run_names_in(text: str) -> set[str]:
    """Those of RUN_NAMES that a plan uses. Checks as much as can be without their values."""
    reader = _Reader({}, True)
    try:
        return reader.check(text)
    except (RecursionError, MemoryError):
        return set()  # Reading it says what is wrong.
    except ValueError as error:
        raise ValueError(f"cannot read the plan: {error}") from None


class _Reader:
    def __init__(self, given: Names, as_plan: bool) -> None:
        self._given, self._as_plan = given, as_plan
        self._names = dict(PLAN_NAMES if as_plan else SCHEDULE_NAMES)
        self._values_held = 0.0
        self._text = ""

    def read(self, text: str) -> Any:
        for name, piece in innermost_first(*screened(text, has_rules=self._as_plan)):
            self._names[name] = self._value(self._tree(piece))
        return self._names[""]

    def check(self, text: str) -> set[str]:
        used = set()
        for name, piece in innermost_first(*screened(text, has_rules=True)):
            nodes = list(ast.walk(self._tree(piece)))
            callees = {node.func for node in nodes if isinstance(node, ast.Call)}
            for node in nodes:
                if isinstance(node, ast.Name) and node.id == "warmup" and node in callees:
                    continue
                if isinstance(node, ast.Name) and node.id in RUN_NAMES:
                    used.add(node.id)
                elif isinstance(node, ast.Name | ast.Attribute):
                    self._value(node)
            self._names[name] = None
        return used

    def _tree(self, text: str) -> ast.expr:
        self._text = text
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # `ast` warns of some text that is then refused.
                return ast.parse(text.lstrip(), mode="eval").body
        except SyntaxError as error:
            place = self._place(error.lineno or 1, (error.offset or 1) - 1, in_bytes=False)
            raise ValueError(f"{error.msg[:200]}{place}") from None

    def _place(self, line: int, column: int, *, in_bytes: bool) -> str:
        body = self._text.lstrip()
        *before, own = body.split("\n")[:line]
        if in_bytes:
            column = len(own.encode()[:column].decode(errors="ignore"))
        index = len(self._text) - len(body) + sum(len(each) + 1 for each in before) + max(column, 0)
        return place_of(self._text, min(index, len(self._text) - 1))

    def _value(self, node: ast.expr) -> Any:
        try:
            return self._evaluate(node)
        except _PlacedError:
            raise
        except (ValueError, TypeError, OverflowError) as error:
            place = self._place(node.lineno, node.col_offset, in_bytes=True)
            raise _PlacedError(f"{str(error)[: 450 if self._as_plan else 300]}{place}") from None

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(bool() | str() | None as value):
                return value
            case ast.Constant(int() | float() as number):
                return float(number)  # So that no power of whole numbers can run for ever.
            case ast.List(items) | ast.Tuple(items):
                return list(map(self._value, items))
            case ast.Name("warmup"):
                return self._given_value("warmup")
            case ast.Name(name):
                return self._names[name] if name in self._names else self._given_value(name)
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                signed = _operand(self._value(operand))
                return _like(-signed, signed) if isinstance(sign, ast.USub) else signed
            case ast.BinOp(left, operation, right):
                return _operate(operation, self._value(left), self._value(right))
            case ast.Call(ast.Name("warmup"), args, keywords):
                return self._call(recipes.warmup, args, keywords)
            case ast.Call(callee, args, keywords):
                return self._call(self._value(callee), args, keywords)
            case ast.Attribute(attr=name):
                raise ValueError(f"names take no prefix: write {name[:40]!r} alone")
        raise ValueError(f"this kind of expression is not allowed: {type(node).__name__}")

    def _given_value(self, name: str) -> float:
        if name in self._given:
            return Computed(self._given[name]())
        if name in PLAN_NAMES.keys() - RUN_NAMES:
            raise ValueError(f"{name} belongs to a plan, and this takes a schedule: use parse_plan")
        if name in RUN_NAMES:
            reader = "parse_plan" if self._as_plan else "parse"
            raise ValueError(
                f"{name!r} has no value. Give it one, as in {reader}(text, {name}=...)"
            )
        known = sorted(each for each in [*self._names, *self._given] if each[:1].isalpha())
        raise ValueError(
            f"unknown name {name[:40]!r}; known: {', '.join(known)}. "
            f"To give it a value, pass {name[:20]}="
        )

    def _call(self, callee: Any, args: list[ast.expr], keywords: list[ast.keyword]) -> Any:
        if not callable(callee):
            raise ValueError("only a function or a schedule can be called")
        named = {keyword.arg or "**": self._value(keyword.value) for keyword in keywords}
        if len(named) < len(keywords):
            raise ValueError("an argument is given twice")
        values = list(map(self._value, args))
        if isinstance(callee, Schedule):
            for value in [*values, *named.values()]:
                _operand(value)
        else:
            first = _first_argument(callee, values, named)
            if callee in (Trend, LastK) and isinstance(first, float) and 0 < first <= MAX_WINDOW:
                self._hold(first)
        return callee(*values, **named)

    def _hold(self, window: float) -> None:
        """Counted here too, since the detectors are built before their controller can count."""
        self._values_held += window
        if self._values_held > 3 * MAX_WINDOW:
            raise ValueError(f"the sum of the rules' windows must be at most {3 * MAX_WINDOW}")


@functools.cache
def _signature_of(function: Any) -> Any:
    import inspect  # Slow to import, and needed only here.

    return inspect.signature(function)


def _first_argument(function: Any, values: list[Any], named: dict[str, Any]) -> Any:
    """Also checks them all against the function's signature."""
    try:
        return next(iter(_signature_of(function).bind(*values, **named).arguments.values()), None)
    except TypeError as error:
        raise ValueError(f"{function.__name__}: {error}") from None


def _operate(operation: ast.operator, left: Any, right: Any) -> Any:
    apply = _OPERATORS[type(operation)]
    left, right = _operand(left), _operand(right)
    if isinstance(left, Schedule) or isinstance(right, Schedule):
        return apply(left, right)
    expression: Schedule = apply(_core.constant(left), right)
    try:
        return _like(expression(0), left, right)
    except ValueError:
        raise ValueError(f"{expression!r} must be a finite number") from None


def _like(result: Any, *operands: object) -> Any:
    return Computed(result) if any(isinstance(each, Computed) for each in operands) else result


def _operand(value: object) -> Schedule | float:
    return value if isinstance(value, Schedule) else _number(value)


def _number(value: object) -> float:
    if not isinstance(value, float):
        kind = "a function that is not called" if callable(value) else type(value).__name__
        advice = ". Put it in Controller(schedule, Rule(...))" if kind in PLAN_NAMES else ""
        raise ValueError(f"expected a number or a schedule, got {kind}{advice}")
    return value
