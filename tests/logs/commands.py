"""Running the commands on logs that a test writes."""

import json

import numpy as np
from click.testing import CliRunner

from paceline.cli._commands import paceline

RUNNER = CliRunner()
RUNNER.mix_stderr = False  # For click 8.1. Later versions always keep the two apart.


def cli(*arguments, status=0):
    result = RUNNER.invoke(paceline, [str(each) for each in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def facts(*arguments):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(cli(*arguments, "--json").stdout, parse_constant=refuse)


def said(*arguments):
    """What a command printed, unwrapped."""
    return " ".join(cli(*arguments).stdout.split())


def write(path, header, *columns):
    rows = "".join(",".join(map(str, row)) + "\n" for row in zip(*columns, strict=True))
    path.write_text(f"{header}\n{rows}")
    return path


def write_run(path, every=1, **columns):
    steps = every * np.arange(len(next(iter(columns.values()))))
    return write(path, ",".join(["step", *columns]), steps, *columns.values())


def noise(count, size=0.02, seed=0):
    return np.random.default_rng(seed).normal(0, size, count)


def falling(count=3000):
    return 2 + 4 / np.sqrt(1 + np.arange(count) / 50) + noise(count)


def flattening(count=3000, at=1000):
    return 2 + 2 * np.maximum(1 - np.arange(count) / at, 0) + noise(count)
