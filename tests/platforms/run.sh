#!/usr/bin/env bash
# Checks the core on aarch64 under qemu, and with Clang and libc++ on Python 3.14.
# It needs Debian or Ubuntu on x86-64. Python 3.14 comes from the PATH, or else from micromamba.
set -euo pipefail
cd "$(dirname "$0")/../.."
out=$PWD/build/platforms
bin=$out/venv/bin
export PATH=$bin:$PATH OMP_NUM_THREADS=1

set_up() {
  local packages=(g++ g++-aarch64-linux-gnu qemu-user clang libc++-dev libc++abi-dev) as_root=() python
  if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update
    "${as_root[@]}" apt-get install --yes --no-install-recommends "${packages[@]}"
  fi
  if [ ! -x "$bin/pip" ]; then
    if ! python=$(python3.14 -c 'import sys; print(sys.executable)' 2>/dev/null); then
      micromamba create --yes --quiet --prefix "$out/python" --channel conda-forge python=3.14
      python=$out/python/bin/python
    fi
    "$python" -m venv "$out/venv"
  fi
  "$bin/pip" install --quiet --no-compile --group core
}

# build_core NAME COMPILER [CMAKE OPTION ...]
build_core() {
  cmake -S . -B "$out/$1" -G Ninja --log-level=WARNING -DPACELINE_WERROR=ON -DCMAKE_CXX_COMPILER="$2" "${@:3}"
  cmake --build "$out/$1"
}

# build_bits NAME COMPILER [FLAG ...]. The core's own flags are left out, as in a user's program.
build_bits() {
  "${@:2}" -std=gnu++17 -O2 -Icpp/include tests/platforms/bits.cpp "$out/$1/libpaceline.a" -o "$out/$1/bits"
}

# compare NAME COMMAND ...
compare() {
  "${@:2}" >"$out/$1.txt"
  "$bin/python" tests/platforms/compare.py "$out/x86-64.txt" "$out/$1.txt"
}

set_up

CXX=clang++ CXXFLAGS=-stdlib=libc++ "$bin/pip" install --quiet --no-build-isolation . \
  -Cbuild-dir="$out/clang" -Ccmake.define.PACELINE_WERROR=ON
build_core x86-64 g++
build_core aarch64 aarch64-linux-gnu-g++ -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64

build_bits x86-64 g++
build_bits clang clang++ -stdlib=libc++ -flto
build_bits aarch64 aarch64-linux-gnu-g++ -static

"$out/x86-64/bits" >"$out/x86-64.txt"
compare portable env PACELINE_PORTABLE=1 "$out/x86-64/bits"
compare clang "$out/clang/bits"
compare aarch64 qemu-aarch64 "$out/aarch64/bits"

"$bin/pytest" -q -p no:cacheprovider tests/core --ignore tests/core/test_against_dlib.py
