"""The `paceline` command.

`_commands` gathers the subcommands, each of which is the module or package of its name. They share
`_errors`, `_options`, `_plans`, `_reading`, `_wording` and `_figures`.
"""

import sys

from paceline._support.extras import needs_extra

__all__ = ["main"]


def main() -> None:
    """Run the command that the process's arguments name, and exit with its status.

    Raises:
        SystemExit: Always. The status is 2 for bad input, or if the `cli` extra is missing.

    Example:
        >>> from contextlib import suppress
        >>> from unittest.mock import patch
        >>> with patch("sys.argv", ["paceline", "--version"]), suppress(SystemExit):
        ...     main()  # doctest: +ELLIPSIS
        paceline ...
    """
    try:
        with needs_extra("cli"):
            from paceline.cli._commands import paceline
    except ImportError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    paceline(prog_name="paceline")
