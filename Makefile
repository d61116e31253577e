# `make demo` and `make test` do all their own set-up, into .venv.
PYTHON ?= python3
BIN := .venv/bin
BUILD := build/editable
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell nproc)

NATIVE := $(shell find CMakeLists.txt cmake include src tests/cpp)
SOURCES := $(filter %.h %.cpp %.cu %.cuh,$(NATIVE) $(wildcard examples/cpp/*))

.PHONY: demo test cpp-example sanitize lint format wheel clean programs linters

demo: .venv/package
	$(BIN)/thinly demo

# The workers share cores, so their idle threads must not spin.
test: .venv/installed cpp-example
	ctest --test-dir $(BUILD) --output-on-failure
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2

# Built as a user would build it, against an installed copy of the core.
cpp-example: .venv/installed
	cmake --install $(BUILD) --component core --prefix $(CURDIR)/build/prefix
	cmake -S examples/cpp -B build/example -G Ninja -DCMAKE_PREFIX_PATH=$(CURDIR)/build/prefix \
	  -DCMAKE_CXX_FLAGS='-Wall -Wextra $(if $(CI),-Werror)'
	cmake --build build/example
	build/example/products cpu

# The core alone, for the CPU only, which also shows that it builds without torch.
sanitize: | programs
	cmake -S . -B build/sanitize -G Ninja -DCMAKE_BUILD_TYPE=None -DTHINLY_CUDA=OFF \
	  -DTHINLY_TESTS=ON -DTHINLY_SANITIZE=ON
	cmake --build build/sanitize
	UBSAN_OPTIONS=print_stacktrace=1 build/sanitize/tests/cpp/thinly_tests --gtest_brief=1

lint: .venv/installed | linters
	clang-format --dry-run --Werror $(SOURCES)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	PYTHONPATH=python $(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/python scripts/tidy.py $(BUILD)

format: .venv/installed
	clang-format -i $(SOURCES)
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format

wheel: .venv/tools
	$(BIN)/pip wheel --no-build-isolation --no-deps --wheel-dir dist .

clean:
	rm -rf build dist .venv/package .venv/installed

programs:
	scripts/ensure-packages.sh g++ cmake ninja-build libgtest-dev nlohmann-json3-dev libxxhash-dev

linters: | programs
	scripts/ensure-packages.sh clang-format clang-tidy-22

# Few of the installed modules are ever imported, so Python compiles those as it meets them. It
# must keep the result, or each process would spend seconds on torch and transformers again.
unexport PYTHONDONTWRITEBYTECODE
.venv/tools: | programs
	$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/ensure-packages.sh python3-venv
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile 'scikit-build-core>=0.11' 'torch>=2.10'
	touch $@

INSTALL = $(BIN)/pip install --no-compile --no-build-isolation --config-settings=build-dir=$(BUILD) \
  --config-settings=cmake.define.THINLY_WERROR=$(if $(CI),ON,OFF)

# The demo needs neither the extras nor the core's tests, which are added to the same build later.
.venv/package: .venv/tools pyproject.toml $(NATIVE)
	$(INSTALL) --editable .
	@cat $(BUILD)/notice.txt
	touch $@

.venv/installed: .venv/tools pyproject.toml $(NATIVE)
	$(INSTALL) --editable '.[dev]' --config-settings=cmake.define.THINLY_TESTS=ON
	@cat $(BUILD)/notice.txt
	touch .venv/package $@
