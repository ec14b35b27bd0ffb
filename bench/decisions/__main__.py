"""Print the tables on `auto` in docs/evaluation.md. From bench/, run `python -m decisions`."""

import argparse

import torch

from decisions import table
from decisions.tasks import TASKS


def main() -> None:
    tasks_by_name = {task.name: task for task in TASKS}
    parser = argparse.ArgumentParser(prog="python -m decisions", description=__doc__)
    parser.add_argument(
        "--task", action="append", choices=tasks_by_name, help="default: all of them"
    )
    parser.add_argument("--no-length", action="store_true", help="judge `auto()` instead")
    arguments = parser.parse_args()
    tasks = [tasks_by_name[name] for name in arguments.task or tasks_by_name]

    # One thread is faster on models this small, and it keeps the order of every sum the same.
    torch.set_num_threads(1)
    if arguments.no_length:
        table.print_table(table.no_length_table(tasks))
    else:
        table.print_table(table.comparison_table(tasks))
        table.print_table(table.peaks_table(tasks))


if __name__ == "__main__":
    main()
