"""Read a schedule from its text. The text is parsed with `ast`, and never run."""

import ast
import copyreg
import functools
import operator
import re
import warnings
from collections.abc import Callable
from itertools import islice
from typing import Any

from paceline import _core, recipes
from paceline._core import MAX_KNOTS, MAX_NODES, Schedule

__all__ = ["parse"]

_MAX_TEXT = 8_000_000

_BLOCKS = ("chain", "constant", "maximum", "minimum", "piecewise", "repeat", "sgdr", "step")
_NAMES: dict[str, Any] = {
    **{name: getattr(_core, name) for name in _BLOCKS},
    **{name: getattr(recipes, name) for name in recipes.__all__},
}
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}

_COMMENT = re.compile(r"#[^\n]*")
_FOREIGN = re.compile(r"""[^A-Za-z0-9_ \t\r\n.,()\[\]'"=+\-*/]|==|(?<!\w)_""", re.ASCII)
# An operand. Its group is set if anything but a separator follows: an operation or a call.
_OPERAND = re.compile(
    r"""(?:[\d.][\d_]*\.?[\d_]*(?:[eE][-+]?\d+)?|\w+|'\w*'|"\w*"|[)\]'"])(?=\s*([^\s,)\]=]))?"""
)
_PAIR = re.compile(r"[,\[] ?\([-\d.e]{1,30}, ?[-\d.e]{1,30}\)")  # A knot, or a constant stage.
_MAX_OPERANDS = 4 * MAX_KNOTS + 10 * MAX_NODES


def parse(text: str) -> Schedule:
    """Build the schedule that `text` describes. Whatever is wrong with it raises ValueError.

    It may use the building blocks and the recipes, numbers, strings, lists and `+ - * / // **`.

    >>> parse("cosine(3e-4, 0, 10 * 1000, warmup=500)")(500)
    0.0003
    >>> parse("0.1 ** (step // 30)")
    0.1 ** (step // 30)
    """
    if not isinstance(text, str):
        raise TypeError(f"parse: text must be a string, got {type(text).__name__}")
    try:
        value = _Reader().read(_screened(text))
        return value if isinstance(value, Schedule) else _core.constant(_number(value))
    except SyntaxError as error:
        near = (error.text or "")[max((error.offset or 1) - 30, 0) :][:60].strip()
        reason = f"{error.msg}, near {near!r}"
    except (RecursionError, MemoryError):
        reason = "it is nested too deeply"
    except (ValueError, TypeError, OverflowError) as error:
        reason = str(error).replace("\n", " ")[:300]
    raise ValueError(f"cannot read the schedule: {reason}")


def _screened(text: str) -> str:
    """Refuse, before `ast` spends time and stack on it, text that no schedule could need."""
    if len(text) > _MAX_TEXT:
        raise ValueError(f"the text must have at most {_MAX_TEXT:,} characters, got {len(text):,}")
    text = _COMMENT.sub("", text.removeprefix("\ufeff")).strip()
    if not text:
        raise ValueError("the text is empty")
    too_large = ValueError(f"the text has more than {MAX_NODES:,} nodes or {MAX_KNOTS:,} knots")
    most_pairs = MAX_KNOTS + min(text.count("chain"), 1) * MAX_NODES
    if text.count("[") > _MAX_OPERANDS or next(islice(_PAIR.finditer(text), most_pairs, None), 0):
        raise too_large
    operations = 0
    for count, operand in enumerate(_OPERAND.finditer(text)):
        operations += operand[1] is not None
        if operations > MAX_NODES or count > _MAX_OPERANDS:
            raise too_large
    if foreign := _FOREIGN.search(text):
        raise ValueError(f"unexpected {foreign[0]!r} at character {foreign.start() + 1}")
    return text


class _Reader:
    def __init__(self) -> None:
        self._names = dict(_NAMES)

    def read(self, text: str) -> Any:
        """Python reads 200 nested brackets and a chain takes three, so deep lists are read first.

        Each is replaced by a name with a leading underscore, which the text itself cannot have.
        """
        if text.count("[") <= 20:
            return self._expression(text)
        pieces: list[str] = []
        opened: list[int] = []
        for piece in re.split(r"([\[\]])", text):
            if piece == "[":
                opened.append(len(pieces))
                if len(opened) > 200:
                    raise RecursionError
            pieces.append(piece)
            if piece == "]" and opened:
                start = opened.pop()
                if opened and len(opened) % 20 == 0:
                    name = f"_{len(self._names)}"
                    self._names[name] = self._expression("".join(pieces[start:]))
                    pieces[start:] = [f" {name} "]
        return self._expression("".join(pieces))

    def _expression(self, text: str) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # `ast` warns of some text that is then refused.
            tree = ast.parse(text, mode="eval")
        return self._value(tree.body)

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(bool() | str() | None as value):
                return value
            case ast.Constant(int() | float() as number):
                return float(number)  # So that no power of whole numbers can run for ever.
            case ast.List(items) | ast.Tuple(items):
                return [self._value(item) for item in items]
            case ast.Name(name) if name in self._names:
                return self._names[name]
            case ast.Name(name):
                raise ValueError(f"unknown name {name[:40]!r}; known: {', '.join(sorted(_NAMES))}")
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                signed = _operand(self._value(operand))
                return -signed if isinstance(sign, ast.USub) else signed
            case ast.BinOp(left, operation, right):
                return _operate(operation, self._value(left), self._value(right))
            case ast.Call(callee, args, keywords):
                return self._call(self._value(callee), args, keywords)
            case ast.Attribute(attr=name):
                raise ValueError(f"names take no prefix: write {name[:40]!r} alone")
        raise ValueError(f"this kind of expression is not allowed: {type(node).__name__}")

    def _call(self, callee: Any, args: list[ast.expr], keywords: list[ast.keyword]) -> Any:
        if not callable(callee):
            raise ValueError("only a function or a schedule can be called")
        named = {keyword.arg or "**": self._value(keyword.value) for keyword in keywords}
        if len(named) < len(keywords):
            raise ValueError("an argument is given twice")
        values = [self._value(argument) for argument in args]
        if isinstance(callee, Schedule):
            for value in [*values, *named.values()]:
                _operand(value)
        else:
            _check_signature(callee, values, named)
        return callee(*values, **named)


@functools.cache
def _signature_of(function: Any) -> Any:
    import inspect  # Slow to import, and needed only here.

    return inspect.signature(function)


def _check_signature(function: Any, values: list[Any], named: dict[str, Any]) -> None:
    try:
        _signature_of(function).bind(*values, **named)
    except TypeError as error:
        raise ValueError(f"{function.__name__}: {error}") from None


def _operate(operation: ast.operator, left: Any, right: Any) -> Schedule | float:
    apply = _OPERATORS[type(operation)]
    left, right = _operand(left), _operand(right)
    if isinstance(left, Schedule) or isinstance(right, Schedule):
        combined: Schedule = apply(left, right)
        return combined
    expression: Schedule = apply(_core.constant(left), right)
    try:
        return expression(0)
    except ValueError:
        raise ValueError(f"{expression!r} must be a finite number") from None


def _operand(value: object) -> Schedule | float:
    return value if isinstance(value, Schedule) else _number(value)


def _number(value: object) -> float:
    if not isinstance(value, float):
        kind = "a function that is not called" if callable(value) else type(value).__name__
        raise ValueError(f"expected a number or a schedule, got {kind}")
    return value


_core.read_text_with(parse)
copyreg.pickle(Schedule, lambda schedule: (parse, (repr(schedule),)))
