"""Reading the parts of an HDF5 model file, as Keras 2.0 to 3 write them."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias

from paceline._support.extras import needs_extra

if TYPE_CHECKING:
    import h5py

Source: TypeAlias = "str | os.PathLike[str] | h5py.File"
File: TypeAlias = "h5py.File"


@contextmanager
def opened(source: Source) -> Iterator[File]:
    """Closes the file only if it opened it."""
    with needs_extra("keras"):
        import h5py

    if isinstance(source, h5py.File):
        yield source
        return
    if os.path.isfile(source) and not h5py.is_hdf5(source):
        raise ValueError(
            f"{source} is not an HDF5 file. Open a .keras file with Keras's load_model"
        )
    with h5py.File(source, "r") as file:
        yield file


def text_of(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def names_in(group: "h5py.Group", attribute: str) -> list[str]:
    """Keras splits a long list of names over `attribute0`, `attribute1` and so on."""
    if attribute in group.attrs:
        return [text_of(name) for name in group.attrs[attribute]]
    names: list[str] = []
    part = 0
    while f"{attribute}{part}" in group.attrs:
        names += names_in(group, f"{attribute}{part}")
        part += 1
    return names


def training_config(file: File) -> dict[str, Any] | None:
    stored = file.attrs.get("training_config")
    return None if stored is None else dict(json.loads(text_of(stored)))


def optimizer_class(config: dict[str, Any]) -> str:
    """Without the package that a registered class is saved with, as in "Custom>Adam"."""
    return str(config["optimizer_config"]["class_name"]).rpartition(">")[2]
