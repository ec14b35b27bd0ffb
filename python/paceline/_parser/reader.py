"""Building the schedule, the plan or the rules that a text describes.

The text's syntax tree is evaluated here, node by node. Only numbers, strings, lists, arithmetic and
calls of a fixed set of names are allowed, so a text cannot run code of its own.
"""

import ast
import contextlib
import functools
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Literal, TypeAlias, overload

from paceline import _core, recipes
from paceline._core import MAX_WINDOW, Controller, LastK, Rule, Schedule, Trend
from paceline._parser.deep_lists import WHOLE_TEXT, pieces_innermost_first
from paceline._parser.places import describe_ast_place
from paceline._parser.screening import screen
from paceline._support.arguments import Computed

if TYPE_CHECKING:
    from inspect import Signature

_BUILDING_BLOCKS = (
    "chain",
    "constant",
    "log",
    "maximum",
    "minimum",
    "piecewise",
    "repeat",
    "sgdr",
    "step",
)

# What the text of a schedule may name: the building blocks and the recipes.
SCHEDULE_NAMES: dict[str, object] = {
    **{name: getattr(_core, name) for name in _BUILDING_BLOCKS},
    **{name: getattr(recipes, name) for name in recipes.__all__},
}

# The text of a plan may also name `Controller`, `auto`, `Rule`, the detectors and the actions.
PLAN_NAMES: dict[str, object] = {
    **SCHEDULE_NAMES,
    **{name: getattr(_core, name) for name in _core.__all__ if name != "Event"},
}

# The names of the numbers that describe a run. `warmup` has two meanings: it is the recipe where
# it is called, and the length of the run's warm-up anywhere else.
RUN_NAMES = ("total", "epoch", "lr", "warmup")

# The numbers that a caller gives to a text, by name. Each is a function that returns the number,
# and is called only if the text uses that name.
Names: TypeAlias = Mapping[str, Callable[[], float]]

_Operand: TypeAlias = Schedule | float

# The screening refuses every other binary operator.
_OPERATORS: dict[type[ast.operator], Callable[[_Operand, _Operand], Schedule]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: operator.pow,
}

# The same limit as a Controller's.
_MAX_SUM_OF_WINDOWS = 3 * MAX_WINDOW

# How many characters of a reason or a name a message keeps, so that a huge text cannot make a huge
# message. A plan's reason may be longer, since it may list more known names.
_MAX_SYNTAX_REASON = 200
_MAX_SCHEDULE_REASON = 300
_MAX_PLAN_REASON = 450
_MAX_QUOTED_NAME = 40
_MAX_NAME_IN_ADVICE = 20


@overload
def read(text: str, names: Names, *, as_plan: Literal[False]) -> Schedule: ...
@overload
def read(text: str, names: Names, *, as_plan: bool) -> Schedule | Controller: ...
def read(text: str, names: Names, *, as_plan: bool) -> Schedule | Controller:
    """Build the schedule or the plan that `text` describes. A number gives a constant schedule.

    Args:
        text: The text to read.
        names: The numbers that the text may use by name.
        as_plan: Whether the text may describe a Controller, and not only a Schedule.

    Raises:
        ValueError: For whatever is wrong with the text.
    """
    with _errors_as_value_error("plan" if as_plan else "schedule"):
        value = _Reader(names, as_plan=as_plan).read(text)
        if isinstance(value, Schedule | Controller):
            return value
        return _core.constant(_checked_number(value))


def read_rules(text: str, names: Names) -> list[Rule]:
    """Build the rules that `text` describes: one rule, or several with commas between them.

    Raises:
        ValueError: For whatever is wrong with the text.
    """
    with _errors_as_value_error("rules"):
        value = _Reader(names, as_plan=True).read(text)
        items = value if isinstance(value, list) else [value]
        return [_checked_rule(item) for item in items]


def run_names_in(text: str) -> set[str]:
    """Those of `RUN_NAMES` that the text of a plan uses as numbers.

    Raises:
        ValueError: For the mistakes that show without those numbers: the syntax, and unknown names.
    """
    try:
        return _Reader({}, as_plan=True).find_run_names(text)
    except (RecursionError, MemoryError):
        return set()  # The text is nested too deeply, which `read` will report.
    except ValueError as error:
        raise ValueError(f"cannot read the plan: {error}") from None


@contextlib.contextmanager
def _errors_as_value_error(subject: str) -> Iterator[None]:
    """Turn any error of reading into a ValueError of one line: "cannot read the <subject>: ..."."""
    try:
        yield
    except (RecursionError, MemoryError):
        raise ValueError(f"cannot read the {subject}: it is nested too deeply") from None
    except (ValueError, TypeError) as error:
        reason = str(error).replace("\n", " ")
        raise ValueError(f"cannot read the {subject}: {reason}") from None


class _PlacedError(ValueError):
    """An error whose message already says where in the text it is."""


class _Reader:
    """Reads one text."""

    def __init__(self, given_names: Names, *, as_plan: bool) -> None:
        self._given_names = given_names
        self._as_plan = as_plan
        # The fixed names, to which the pieces of the text are added as they are read.
        self._known_names = dict(PLAN_NAMES if as_plan else SCHEDULE_NAMES)
        self._sum_of_windows = 0.0
        # The text of the piece that is being read. The positions of nodes refer to it.
        self._piece_text = ""

    def read(self, text: str) -> object:
        """Whatever `text` evaluates to, which the caller must check."""
        screened = screen(text, may_have_rules=self._as_plan)
        for piece in pieces_innermost_first(screened):
            tree = self._parse(piece.text)
            self._known_names[piece.name] = self._value_of(tree)
        return self._known_names[WHOLE_TEXT]

    def find_run_names(self, text: str) -> set[str]:
        """Those of `RUN_NAMES` that `text` uses. It checks the other names, and builds nothing."""
        used_names = set()
        screened = screen(text, may_have_rules=True)
        for piece in pieces_innermost_first(screened):
            tree = self._parse(piece.text)
            used_names |= self._find_run_names_in_tree(tree)
            self._known_names[piece.name] = None  # So that later pieces may name it.
        return used_names

    def _find_run_names_in_tree(self, tree: ast.expr) -> set[str]:
        nodes = list(ast.walk(tree))
        callees = {node.func for node in nodes if isinstance(node, ast.Call)}
        used_names = set()
        for node in nodes:
            if isinstance(node, ast.Name) and node.id in RUN_NAMES:
                is_the_recipe = node.id == "warmup" and node in callees
                if not is_the_recipe:
                    used_names.add(node.id)
            elif isinstance(node, ast.Name | ast.Attribute):
                self._value_of(node)  # This refuses an unknown name, and a name with a prefix.
        return used_names

    def _parse(self, piece_text: str) -> ast.expr:
        self._piece_text = piece_text
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # `ast` warns of some text that is then refused.
                return ast.parse(piece_text.lstrip(), mode="eval").body
        except SyntaxError as error:
            line = error.lineno or 1
            column = (error.offset or 1) - 1
            place = describe_ast_place(piece_text, line, column, column_is_in_bytes=False)
            raise ValueError(f"{error.msg[:_MAX_SYNTAX_REASON]}{place}") from None

    def _value_of(self, node: ast.expr) -> object:
        """Evaluate `node`. An error's message is given the place of the innermost failed node."""
        try:
            return self._evaluate(node)
        except _PlacedError:
            raise
        except (ValueError, TypeError, OverflowError) as error:
            max_length = _MAX_PLAN_REASON if self._as_plan else _MAX_SCHEDULE_REASON
            reason = str(error)[:max_length]
            place = describe_ast_place(
                self._piece_text, node.lineno, node.col_offset, column_is_in_bytes=True
            )
            raise _PlacedError(f"{reason}{place}") from None

    def _evaluate(self, node: ast.expr) -> object:
        match node:
            case ast.Constant(bool() | str() | None as value):
                return value
            case ast.Constant(int() | float() as number):
                # Every number is a float, since a power of integers could take for ever.
                return float(number)
            case ast.List(items) | ast.Tuple(items):
                return list(map(self._value_of, items))
            case ast.Name("warmup"):
                return self._given_number("warmup")  # It is not called, so it is not the recipe.
            case ast.Name(name) if name in self._known_names:
                return self._known_names[name]
            case ast.Name(name):
                return self._given_number(name)
            case ast.UnaryOp(ast.UAdd(), operand):
                return _checked_operand(self._value_of(operand))
            case ast.UnaryOp(ast.USub(), operand):
                return _negate(self._value_of(operand))
            case ast.BinOp(left, operation, right):
                return _apply_operator(operation, self._value_of(left), self._value_of(right))
            case ast.Call(ast.Name("warmup"), arguments, keywords):
                return self._call(recipes.warmup, arguments, keywords)
            case ast.Call(callee, arguments, keywords):
                return self._call(self._value_of(callee), arguments, keywords)
            case ast.Attribute(attr=name):
                raise ValueError(f"names take no prefix: write {name[:_MAX_QUOTED_NAME]!r} alone")
        raise ValueError(f"this kind of expression is not allowed: {type(node).__name__}")

    def _given_number(self, name: str) -> float:
        """The number that the caller gave under this name."""
        if name not in self._given_names:
            raise ValueError(self._explain_missing_name(name))
        get_number = self._given_names[name]
        return Computed(get_number())

    def _explain_missing_name(self, name: str) -> str:
        if name in RUN_NAMES:
            function = "parse_plan" if self._as_plan else "parse"
            return f"{name!r} has no value. Give it one, as in {function}(text, {name}=...)"
        if name in PLAN_NAMES:
            return f"{name} belongs to a plan, and this takes a schedule: use parse_plan"

        # The names of the text's own pieces do not start with a letter, and are left out.
        all_names = [*self._known_names, *self._given_names]
        usable_names = sorted(known for known in all_names if known[:1].isalpha())
        return (
            f"unknown name {name[:_MAX_QUOTED_NAME]!r}; known: {', '.join(usable_names)}. "
            f"To give it a value, pass {name[:_MAX_NAME_IN_ADVICE]}="
        )

    def _call(
        self, callee: object, argument_nodes: list[ast.expr], keyword_nodes: list[ast.keyword]
    ) -> object:
        if not callable(callee):
            raise ValueError("only a function or a schedule can be called")

        keywords: dict[str, object] = {}
        for keyword in keyword_nodes:
            # `**mapping` has no name. No function takes one called "**", so it is refused below.
            keywords[keyword.arg or "**"] = self._value_of(keyword.value)
        if len(keywords) < len(keyword_nodes):
            raise ValueError("an argument is given twice")
        arguments = list(map(self._value_of, argument_nodes))

        self._check_call(callee, arguments, keywords)
        return callee(*arguments, **keywords)

    def _check_call(
        self, callee: Callable[..., object], arguments: list[object], keywords: dict[str, object]
    ) -> None:
        if isinstance(callee, Schedule):
            # In Python a schedule also takes a list of steps, but a text has no use for the array.
            for argument in [*arguments, *keywords.values()]:
                _checked_operand(argument)
            return

        by_parameter = _match_to_parameters(callee, arguments, keywords)
        if callee is Trend:
            self._count_window(by_parameter["window"])
        elif callee is LastK:
            self._count_window(by_parameter["k"])

    def _count_window(self, window: object) -> None:
        """Limit the memory of all the text's detectors, before the next one allocates its window.

        A Controller checks the same sum, but only after all of its detectors have been built.
        """
        if not (isinstance(window, float) and 0 < window <= MAX_WINDOW):
            return  # The detector refuses this window itself.
        self._sum_of_windows += window
        if self._sum_of_windows > _MAX_SUM_OF_WINDOWS:
            raise ValueError(f"the sum of the rules' windows must be at most {_MAX_SUM_OF_WINDOWS}")


def _match_to_parameters(
    function: Callable[..., object], arguments: list[object], keywords: dict[str, object]
) -> Mapping[str, object]:
    """The arguments of a call, by their parameters' names. Raises ValueError if they do not fit."""
    try:
        return _signature_of(function).bind(*arguments, **keywords).arguments
    except TypeError as error:
        raise ValueError(f"{function.__name__}: {error}") from None


@functools.cache
def _signature_of(function: Callable[..., object]) -> "Signature":
    import inspect  # It is slow to import, and only this function needs it.

    return inspect.signature(function)


def _negate(value: object) -> _Operand:
    operand = _checked_operand(value)
    if isinstance(operand, Computed):
        return Computed(-operand)
    return -operand


def _apply_operator(operation: ast.operator, left: object, right: object) -> _Operand:
    """The result of a binary operator: a schedule if either side is one, or else a number."""
    apply = _OPERATORS[type(operation)]
    left_operand = _checked_operand(left)
    right_operand = _checked_operand(right)
    if isinstance(left_operand, Schedule) or isinstance(right_operand, Schedule):
        return apply(left_operand, right_operand)

    # Two numbers are combined as a constant schedule, so that they follow the core's arithmetic.
    expression = apply(_core.constant(left_operand), right_operand)
    try:
        result = expression(0)
    except ValueError:
        raise ValueError(f"{expression!r} must be a finite number") from None
    # A number that depends on a given name stays marked, so that it may be rounded to a whole one.
    if isinstance(left_operand, Computed) or isinstance(right_operand, Computed):
        return Computed(result)
    return result


def _checked_rule(value: object) -> Rule:
    """`value` if it is a rule. Otherwise raises ValueError."""
    if not isinstance(value, Rule):
        raise ValueError(f"expected Rule(detector, action), got {type(value).__name__}")
    return value


def _checked_operand(value: object) -> _Operand:
    """`value` if it is a schedule or a number. Otherwise raises ValueError."""
    if isinstance(value, Schedule):
        return value
    return _checked_number(value)


def _checked_number(value: object) -> float:
    """`value`, which is not a schedule, if it is a number. Otherwise raises ValueError."""
    if isinstance(value, float):
        return value
    kind = "a function that is not called" if callable(value) else type(value).__name__
    message = f"expected a number or a schedule, got {kind}"
    if kind in PLAN_NAMES:  # Such as a rule, a detector or an action.
        message += ". Put it in Controller(schedule, Rule(...))"
    raise ValueError(message)
