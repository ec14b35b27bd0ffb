"""Fills the results page, and the figures in the README, from the tables in docs/results."""

from collections.abc import Sequence
from pathlib import Path

import jinja2
from tables import markdown, read_csv

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "docs" / "results"

# The README's figures lie between these two lines.
FIGURES_BEGIN = "<!-- `make results` writes these figures. -->\n"
FIGURES_END = "<!-- End of the figures. -->\n"

Record = dict[str, str]  # A row's cells, by the titles of their columns.


def records(name: str) -> list[Record]:
    titles, *rows = read_csv(DATA / f"{name}.csv")
    return [dict(zip(titles, cells, strict=True)) for cells in rows]


def row(name: str, *first_cells: str) -> Record:
    """The one row of a table that begins with these cells."""
    found = [
        record
        for record in records(name)
        if tuple(record.values())[: len(first_cells)] == first_cells
    ]
    if len(found) != 1:
        raise ValueError(f"{name}.csv has {len(found)} rows that begin with {first_cells}")
    return found[0]


def as_markdown(chosen: Sequence[Record]) -> str:
    titles = list(chosen[0])
    return markdown([titles, *(list(record.values()) for record in chosen)])


def table(name: str) -> str:
    return as_markdown(records(name))


def span(name: str, title: str) -> str:
    """The lowest and the highest cell of a column of numbers or percentages."""
    cells = [record[title] for record in records(name)]
    cells.sort(key=lambda cell: float(cell.removesuffix("%")))
    return f"{cells[0]} to {cells[-1]}"


def _filled(template_name: str) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
        extensions=["jinja2.ext.do"],
    )
    template = environment.get_template(template_name)
    functions = (records, row, as_markdown, table, span)
    return template.render({function.__name__: function for function in functions})


def texts() -> dict[Path, str]:
    """What each of the two files should hold."""
    readme = ROOT / "README.md"
    before, rest = readme.read_text(encoding="utf-8").split(FIGURES_BEGIN)
    _, after = rest.split(FIGURES_END)
    figures = FIGURES_BEGIN + _filled("readme_figures.md.jinja") + FIGURES_END
    return {
        ROOT / "docs" / "results.md": _filled("results.md.jinja"),
        readme: before + figures + after,
    }
