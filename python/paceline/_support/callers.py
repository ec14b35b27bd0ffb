"""Finding a host that does not pass itself to what it calls."""

import inspect
from typing import Any


def calling_instance(kind: type, within: int) -> Any:
    """The nearest `self` of this kind in the last `within` calls, or None."""
    frame = inspect.currentframe()
    for _ in range(within):
        if frame is None or (frame := frame.f_back) is None:
            break
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(instance := frame.f_locals.get("self"), kind):
            return instance
    return None
