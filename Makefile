# Each target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

CPP := $(shell find cpp examples tests -name '*.cpp' -o -name '*.hpp')
INSTALL := $(BIN)/pip install --quiet --no-deps --no-build-isolation -Ccmake.define.PACELINE_WERROR=ON
PYTEST_ENV := OMP_NUM_THREADS=1 PYTHONPATH="$(CURDIR)/tests/startup"
PYTEST := $(PYTEST_ENV) $(BIN)/pytest -q --disable-warnings -p no:cacheprovider
KERAS_TESTS := $(wildcard tests/adapters/test_keras_*.py) tests/adapters/test_state_matrix.py -k keras
KERAS_RUNS := test-keras-jax test-keras-legacy test-keras-torch
# The longest come first, so that both jobs end at about the same time.
TESTS := test-adapters test-project test-sanitized test-core $(KERAS_RUNS)
QUICK_TESTS := check-core check-torch
IN_PARALLEL := -j2 $(if $(filter 3.%,$(MAKE_VERSION)),,--output-sync)

.PHONY: demo check test docs bench results floors platforms windows wheels gpu offline-build format lint
.PHONY: $(TESTS) $(QUICK_TESTS) test-keras

demo: .venv/demo.stamp .venv/built.stamp
	$(BIN)/python examples/digits.py

test: .venv/dev.stamp .venv/built.stamp
	$(MAKE) $(IN_PARALLEL) $(TESTS) lint

# The quick part of `make test`. It needs neither dlib nor TensorFlow.
check: .venv/check.stamp .venv/built.stamp
	$(MAKE) $(IN_PARALLEL) $(QUICK_TESTS) lint

$(TESTS) bench: .venv/dev.stamp .venv/built.stamp
$(QUICK_TESTS) lint format: .venv/check.stamp .venv/built.stamp

check-core:
	PACELINE_EXAMPLES=30 $(PYTEST) tests/core --ignore tests/core/test_against_dlib.py

check-torch:
	$(PYTEST) $(patsubst %,tests/adapters/test_torch_%.py,groups losses resume rollback starts)

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest paceline._core --mypy-config-file pyproject.toml

format:
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CPP)

test-core:
	$(PYTEST) tests/core tests/logs

test-adapters:
	KERAS_BACKEND=tensorflow $(PYTEST) tests/adapters

test-keras: $(KERAS_RUNS)

test-keras-jax:
	KERAS_BACKEND=jax $(PYTEST) $(KERAS_TESTS)

test-keras-torch:
	KERAS_BACKEND=torch $(PYTEST) $(KERAS_TESTS)

test-keras-legacy:
	KERAS_BACKEND=tensorflow TF_USE_LEGACY_KERAS=1 $(PYTEST) $(KERAS_TESTS)

test-project:
	KERAS_BACKEND=tensorflow $(PYTEST) tests/project

# Needs Linux and GCC. -S keeps the ordinary build, which is installed as editable, out of the way.
test-sanitized:
	CMAKE_BUILD_PARALLEL_LEVEL=1 CXXFLAGS=-Og $(INSTALL) . --upgrade --target build/sanitized \
		-Cbuild-dir=build/asan -Ccmake.build-type=None -Ccmake.define.PACELINE_SANITIZE=ON
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc PACELINE_EXAMPLES=40 \
		PYTHONPATH="build/sanitized:$$($(BIN)/python -c 'import site; print(*site.getsitepackages())')" \
		$(BIN)/python -S -m pytest -q --capture=sys -p no:cacheprovider tests/core \
		-k 'not (every_window or ten_million or limits_are_exactly or 1.000001)'

docs: .venv/dev.stamp .venv/built.stamp
	KERAS_BACKEND=tensorflow $(BIN)/sphinx-build --quiet --fail-on-warning docs build/site

bench:
	$(BIN)/pytest -q --disable-warnings --benchmark-quiet bench

# It takes hours, and goes on from its finished trainings if it is interrupted.
results: .venv/decisions.stamp .venv/built.stamp
	cd bench && $(BIN)/python -m results

# Each adapter at the oldest versions that pyproject.toml allows. It downloads several GB.
floors: .venv/dev.stamp
	$(BIN)/python tests/floors.py

# aarch64 under qemu, and Clang with libc++ on Python 3.14. It installs Debian's packages for them.
platforms:
	tests/platforms/run.sh

# The module for Windows, by mingw-w64, and its tests under Wine. It installs Debian's packages.
windows: .venv/demo.stamp
	tests/platforms/windows.sh

# `make wheels` needs the network, and `make gpu` then does not. $(PYTHON) brings torch for CUDA.
wheels:
	$(PYTHON) tests/gpu.py wheels

offline-build:
	$(PYTHON) tests/gpu.py build

gpu:
	$(PYTHON) tests/gpu.py

.venv/decisions.stamp: .venv/dev.stamp
	$(BIN)/pip install --quiet --no-warn-conflicts --group decisions
	touch $@

.venv/pip.stamp:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	touch $@

.venv/demo.stamp: pyproject.toml .venv/pip.stamp
	$(BIN)/pip install --group demo
	touch $@

.venv/check.stamp: pyproject.toml .venv/demo.stamp
	$(BIN)/pip install --quiet --no-warn-conflicts --group check
	touch $@

.venv/dev.stamp: pyproject.toml .venv/check.stamp
	@echo "dlib, the tests' oracle, compiles for about 15 minutes the first time."
	DS_ACCELERATOR=cpu $(BIN)/pip install --quiet --no-warn-conflicts --group dev
	$(BIN)/pip install --quiet --no-deps --group peers
	touch $@

.venv/built.stamp: $(filter cpp/%,$(CPP)) CMakeLists.txt .venv/demo.stamp
	$(INSTALL) --editable . -Cbuild-dir=build/dev
	touch $@
