"""Compare two outputs of bits.cpp, and fail with the cases that differ.

Usage: python compare.py EXPECTED FOUND
"""

import math
import sys
from pathlib import Path

# A probability comes from the maths library's erfc. glibc builds that with fused multiply-add for
# aarch64, and without for x86-64.
ERFC_ULPS = 4


def read_cases(path):
    lines = path.read_text().strip("\n").splitlines()
    return {name: values.split() for name, values in (line.split("\t") for line in lines)}


def ulps_between(first, second):
    first, second = float.fromhex(first), float.fromhex(second)
    return abs(first - second) / math.ulp(first)


def compare(expected, found):
    """Print each difference, and say whether all are allowed."""
    assert list(expected) == list(found), "the cases have different names"
    passes = True
    for name, values in expected.items():
        assert len(values) == len(found[name]), f"{name}: the numbers of values differ"
        wrong = [(a, b) for a, b in zip(values, found[name], strict=True) if a != b]
        if wrong and name.startswith("probabilities"):
            worst = max(ulps_between(*pair) for pair in wrong)
            print(f"  {name}: {len(wrong)} of {len(values)} differ, by at most {worst:g} ulps")
            passes &= worst <= ERFC_ULPS
        elif wrong:
            print(f"  {name}: {len(wrong)} of {len(values)} differ, first {wrong[0]}")
            passes = False
    return passes


if __name__ == "__main__":
    paths = [Path(argument) for argument in sys.argv[1:]]
    expected, found = map(read_cases, paths)
    count = sum(map(len, expected.values()))
    print(f"{paths[1].stem} against {paths[0].stem}: {count:,} values in {len(expected)} cases")
    if not compare(expected, found):
        sys.exit("The builds disagree.")
    print("  They agree.")
