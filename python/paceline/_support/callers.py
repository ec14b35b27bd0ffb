"""Finding a host that does not pass itself to what it calls."""

import inspect
from collections.abc import Container, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any


def calling_instance(kind: type, within: int) -> Any:
    """The nearest `self` of this kind in the last `within` calls, or None."""
    methods = (each for each in _frames(within) if each.f_code.co_varnames[:1] == ("self",))
    instances = (each.f_locals.get("self") for each in methods)
    return next((each for each in instances if isinstance(each, kind)), None)


def locals_of_caller(codes: Container[CodeType], within: int) -> Mapping[str, Any] | None:
    """Those of the nearest call of one of these functions, or None."""
    return next((each.f_locals for each in _frames(within) if each.f_code in codes), None)


def _frames(count: int) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    for _ in range(count + 4):  # The first few are in this module.
        if frame is None or (frame := frame.f_back) is None:
            return
        yield frame
