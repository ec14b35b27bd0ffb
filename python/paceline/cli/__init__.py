"""The `paceline` command."""

import sys

from paceline._support.extras import needs_extra

__all__ = ["main"]


def main() -> None:
    """Run the command that the process's arguments name."""
    try:
        with needs_extra("cli"):
            from paceline.cli._commands import paceline
    except ImportError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    paceline(prog_name="paceline")
