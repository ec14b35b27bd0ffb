"""The lines of the Markdown tables that the evaluation scripts print."""


def row(*cells: object) -> str:
    """One line of a table."""
    return f"| {' | '.join(map(str, cells))} |"


def heading(*titles: str) -> str:
    """The first two lines of a table: the titles of its columns, and the rule below them."""
    rule = "|---" * len(titles) + "|"
    return f"{row(*titles)}\n{rule}"
