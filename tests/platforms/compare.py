"""Compare two outputs of bits.cpp, and name the cases that differ.

Usage: python compare.py EXPECTED FOUND
"""

import sys
from itertools import zip_longest
from pathlib import Path


def read_cases(path):
    lines = path.read_text().strip("\n").splitlines()
    return {name: values.split() for name, values in (line.split("\t") for line in lines)}


def differences(expected, found):
    for name in expected | found:
        pairs = zip_longest(expected.get(name, []), found.get(name, []))
        if wrong := [pair for pair in pairs if pair[0] != pair[1]]:
            yield f"{name}: {len(wrong)} values differ, first {wrong[0][0]} and {wrong[0][1]}"


if __name__ == "__main__":
    paths = [Path(argument) for argument in sys.argv[1:]]
    expected, found = map(read_cases, paths)
    if wrong := list(differences(expected, found)):
        sys.exit("\n".join([f"{paths[1].stem} differs from {paths[0].stem}:", *wrong]))
    count = sum(map(len, found.values()))
    print(f"{paths[1].stem}: the same {count:,} values as {paths[0].stem}, in {len(found)} cases")
