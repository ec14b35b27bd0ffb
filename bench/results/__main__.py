"""From bench/, `python -m results` measures everything, and rewrites the docs' figures."""

import argparse
import logging
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import forecast_cases
import forecasts
import torch
from tables import markdown, write_csv
from tqdm import tqdm

from results import guard_picture, pages
from results.catalogue import TABLES


def prepare_to_train() -> None:
    # One thread is faster on models this small, and it keeps the order of every sum the same.
    torch.set_num_threads(1)
    # A model that has blown up is full of denormal numbers, which make it several times slower.
    torch.set_flush_denormal(True)
    # Many of these runs are meant to go wrong, and the tables count the warnings of `tune`.
    warnings.simplefilter("ignore", UserWarning)
    logging.getLogger("paceline").disabled = True


def measure_speed(path: Path) -> None:
    pytest = [sys.executable, "-m", "pytest", "-q", "--disable-warnings", "--benchmark-quiet"]
    benchmarks = ["bench", "--ignore=bench/test_7_gpu.py", f"--table={path}"]
    subprocess.run([*pytest, *benchmarks], cwd=pages.ROOT, check=True)


def measure_everything() -> None:
    """The docs change only once all is measured, so they never mix the tables of two runs."""
    if not forecast_cases.DATA.is_dir():
        sys.exit(f"The real logs are missing from {forecast_cases.DATA}")
    with TemporaryDirectory() as name:
        folder = Path(name)
        measure_speed(folder / "speed.csv")
        for table_name, table in tqdm(TABLES.items(), unit="table"):
            write_csv(folder / f"{table_name}.csv", table())
        guard_picture.save(folder / "guard.png")
        forecasts.save_picture(folder / "forecast.png")
        shutil.copytree(folder, pages.DATA, dirs_exist_ok=True, copy_function=shutil.copyfile)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m results", description=__doc__)
    parser.add_argument("--print", choices=TABLES, help="only measure this table, and print it")
    parser.add_argument(
        "--pages", action="store_true", help="only rewrite the pages, from the saved tables"
    )
    arguments = parser.parse_args()

    prepare_to_train()
    if arguments.print:
        print(markdown(TABLES[arguments.print]()))
        return
    if not arguments.pages:
        measure_everything()
    for path, text in pages.texts().items():
        path.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
