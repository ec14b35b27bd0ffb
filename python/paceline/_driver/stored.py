"""Reading the state that adapters store around a controller's. Damage raises ValueError."""

from collections.abc import Mapping
from typing import Any


def check_version(state: object, newest: int) -> None:
    version = field(state, "version", int)
    if not 1 <= version <= newest:
        origin = "from a newer paceline" if version > newest else "which is unknown"
        raise ValueError(
            f"state has format version {version}, {origin}: this one reads up to version {newest}"
        )


def field(state: object, key: str, *kinds: type) -> Any:
    if not isinstance(state, Mapping):
        raise ValueError(f"state must be a dict, got {type(state).__name__}")
    if key not in state:
        raise ValueError(f"state is damaged: it has no {key!r}")
    return _checked(state[key], key, kinds)


def list_field(state: object, key: str, *kinds: type) -> list[Any]:
    return [_checked(item, key, kinds) for item in field(state, key, list, tuple)]


def _checked(value: object, key: str, kinds: tuple[type, ...]) -> Any:
    if not isinstance(value, kinds) or isinstance(value, bool):
        expected = " or ".join(kind.__name__ for kind in kinds)
        raise ValueError(f"state is damaged: {key!r} holds {type(value).__name__}, not {expected}")
    return value
