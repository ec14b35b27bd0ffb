"""A fit under Lightning's `ddp_spawn`, whose `on_event` writes to a file in the given folder."""

import functools
import sys
from pathlib import Path

from lightning_support import fit

from paceline.lightning import Scheduler


def note(path, event):
    with path.open("a") as file:
        print(event.step, event.kind, file=file)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    on_event = functools.partial(note, folder / "events.txt")
    callback = Scheduler(rules="Rule(Patience(20), Cut(0.5))", sync_every=1, on_event=on_event)
    fit(callback, [1.0] * 60, folder, strategy="ddp_spawn", devices=2)
