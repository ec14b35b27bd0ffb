#!/usr/bin/env bash
# Builds the module for Windows with mingw-w64, and runs the tests that need no framework under Wine.
# It needs Debian or Ubuntu on x86-64, and micromamba for Windows's Python. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
out=$PWD/build/windows
bin=$PWD/.venv/bin
# Wine 8 lacks functions that Python 3.12 and NumPy 2 call.
version=3.11
libraries=('numpy<2' beautifulsoup4 colorama hypothesis psutil pytest regex scikit-learn scipy tqdm)
libraries+=(click matplotlib 'pandas<3' 'plotext<7' 'pyarrow<18' rich tensorboard)
export WINEPREFIX=$out/wine WINEDEBUG=-all OMP_NUM_THREADS=1 MPLBACKEND=Agg

set_up() {
  local packages=(g++-mingw-w64-x86-64-posix wine wine64) as_root=()
  if ! dpkg -s "${packages[@]}" >/dev/null 2>&1; then
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update
    "${as_root[@]}" apt-get install --yes --no-install-recommends "${packages[@]}"
  fi
  if [ ! -d "$out/python" ]; then
    micromamba create --yes --quiet --prefix "$out/python" --platform win-64 \
      --channel conda-forge "python=$version"
    "$bin/pip" install --quiet --no-warn-conflicts --no-compile --only-binary=:all: --upgrade \
      --platform win_amd64 --python-version $version --target "$out/python/Lib/site-packages" \
      "${libraries[@]}"
    wine winecfg -v win10
  fi
}

build() {
  "$bin/cmake" -S . -B "$out/build" -G Ninja --log-level=WARNING \
    -DCMAKE_MAKE_PROGRAM="$bin/ninja" -DSKBUILD=ON -DPACELINE_WERROR=ON \
    -DCMAKE_SYSTEM_NAME=Windows -DCMAKE_CXX_COMPILER=x86_64-w64-mingw32-g++-posix \
    -Dpybind11_DIR="$("$bin/python" -m pybind11 --cmakedir)" -DPYBIND11_USE_CROSSCOMPILING=ON \
    -DPython_INCLUDE_DIR="$out/python/include" \
    -DPython_LIBRARY="$out/python/libs/python${version/./}.lib" \
    -DPYTHON_MODULE_EXTENSION=.pyd -DPYTHON_MODULE_DEBUG_POSTFIX= -DPYTHON_IS_DEBUG=OFF
  "$bin/cmake" --build "$out/build"
  local site=$out/python/Lib/site-packages
  rm -rf "$site/paceline"
  cp -r python/paceline "$site"
  "$bin/cmake" --install "$out/build" --prefix "$site"
}

set_up
build
# The example needs torch. MinGW's `pow` is off by some parts in 10^9 for a power of 10^7.
left_out='the_example_resumes or (growth_near_one and 1.0000001)'
[ $# -gt 0 ] || set -- tests/core tests/logs --ignore tests/core/test_against_dlib.py -k "not ($left_out)"
# Python cannot start under Wine unless its standard streams are pipes.
true | wine "$out/python/python.exe" -m pytest -q -p no:cacheprovider "$@" 2>&1 | cat
