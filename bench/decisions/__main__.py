"""Print the tables on `auto` in docs/evaluation.md. From bench/, run `python -m decisions`."""

import argparse

import torch

from decisions import table
from decisions.tasks import TASKS


def main() -> None:
    known = {task.name: task for task in TASKS}
    parser = argparse.ArgumentParser(prog="python -m decisions", description=__doc__)
    parser.add_argument("--task", action="append", choices=known, help="default: all of them")
    parser.add_argument("--no-length", action="store_true", help="judge `auto()` instead")
    arguments = parser.parse_args()
    tasks = [known[name] for name in arguments.task or known]
    torch.set_num_threads(1)  # Faster on models this small, and sums keep their order.
    for rows in [table.no_length] if arguments.no_length else [table.comparison, table.peaks]:
        for row in rows(tasks):
            print(row, flush=True)
        print()


if __name__ == "__main__":
    main()
