# Every target sets up what it needs: system packages, a virtual environment, and the extension, built in place.
PYTHON ?= python3
VENV ?= .venv
VERSIONS ?= torch-2.11.0 torch-2.14.1 tensorflow-2.18.1 tensorflow-2.22.0 jax-0.6.2 jax-0.10.2
OLDEST ?= .venv-oldest
# Many tests wait for a deadline, so there is one process more than there are cores.
JOBS ?= $(shell expr $$(nproc) + 1)
CHAOS_SEEDS ?= 0:200
ELASTIC_SEEDS ?= 0:500
FUZZ_TARGETS ?= messages framing listener caller address column stream
FUZZ_RUNS ?= 5000
FUZZ_SEED ?= 1
BIN := $(abspath $(VENV))/bin
BUILD := build/dev
export PATH := $(BIN):$(PATH)
# Programs that are started by name must come from that environment too.
OLDEST_PYTHON := PATH="$(abspath $(OLDEST))/bin:$(PATH)" $(abspath $(OLDEST))/bin/python

CXX_FILES = $(shell find $(wildcard include src tests benchmarks examples) -name "*.cpp" -o -name "*.h")
CCACHE = $$(command -v ccache)
# With relative paths, the builds of packages in other folders reuse this one's objects.
export CCACHE_BASEDIR ?= $(or $(shell ccache --get-config base_dir 2>/dev/null),$(CURDIR))
export PYTHON
unexport MAKEFLAGS # ninja cannot use the job server of this make
unexport PYTHONDONTWRITEBYTECODE # packages are installed uncompiled, so each worker would compile torch
BUILD_SETTINGS = --config-settings=build-dir=$(BUILD) \
  --config-settings=cmake.define.CMAKE_CXX_COMPILER_LAUNCHER=$(CCACHE)
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
PYTEST := -m pytest -n $(JOBS) --maxprocesses 4
FOR_TESTS := python compiler openssl ccache googletest java sshd mpirun namespaces etcd

.PHONY: build build-oldest demo test test-all test-cpp test-versions dist check-packages bench lint format clean
.PHONY: system-packages build-core build-tests build-sanitized sanitize sanitize-address sanitize-thread fuzz chaos soak docs
.PHONY: build-address build-thread

system-packages:
	@scripts/require $(FOR_TESTS)

# The demo's packages are the first part of the development environment.
$(VENV)/.base: requirements-demo.txt
	@scripts/require python compiler openssl
	@scripts/make-venv $(VENV)
	@scripts/install-requirements $(VENV) requirements-demo.txt
	@touch $@

$(VENV)/.spark: $(VENV)/.base
	@scripts/install-requirements $(VENV) /dev/null $$(sed -n 's/^pyspark.*==/pyspark==/p' requirements-dev.txt)
	@touch $@

$(VENV)/.requirements: $(VENV)/.base requirements-dev.txt
	@scripts/install-requirements $(VENV) requirements-dev.txt
	@touch $@ $(VENV)/.spark

$(VENV)/.models: $(VENV)/.requirements scripts/fetch-models
	@scripts/fetch-models
	@touch $@

$(VENV)/.compat: $(VENV)/.requirements compat/pyproject.toml
	$(PIP) install --no-deps --no-build-isolation -e compat
	@touch $@

$(VENV)/.built: $(VENV)/.base pyproject.toml CMakeLists.txt $(shell find cmake include src)
	@echo "Building Roundel"
	@$(PIP) install --no-deps --no-build-isolation -e . $(BUILD_SETTINGS)
	@touch $@

build: $(VENV)/.built $(VENV)/.compat

# The second environment has the oldest supported packages, which need Python 3.11, and takes Roundel as wheels.
$(OLDEST)/.requirements: requirements-oldest.txt
	@scripts/require python
	@scripts/make-venv $(OLDEST) 3.11
	@scripts/install-requirements $(OLDEST) requirements-oldest.txt
	@touch $@

$(OLDEST)/.built: $(OLDEST)/.requirements $(VENV)/.requirements $(VENV)/.built $(shell find python compat -name "*.py")
	rm -rf build/wheels
	if $(BIN)/python -c 'import sys; sys.exit(sys.version_info[:2] != (3, 11))'; \
	then $(PIP) wheel --no-deps --no-build-isolation -w build/wheels . $(BUILD_SETTINGS); \
	else $(OLDEST)/bin/pip wheel --quiet --no-deps -w build/wheels .; fi
	$(PIP) wheel --no-deps --no-build-isolation -w build/wheels ./compat
	$(OLDEST)/bin/pip install --quiet --disable-pip-version-check --no-deps --force-reinstall build/wheels/*.whl
	@touch $@

build-oldest: $(OLDEST)/.built

# It trains on Spark if there is Java, and otherwise on local processes.
demo: $(VENV)/.built $(if $(or $(JAVA_HOME),$(shell command -v java)),$(VENV)/.spark)
	@$(BIN)/python examples/demo.py

# The C++ tests and clang-tidy share one build folder.
build/cpp/build.ninja: $(VENV)/.base
	@scripts/require googletest
	cmake -S . -B build/cpp -G Ninja -DROUNDEL_TESTS=ON -DROUNDEL_PYTHON=ON -DROUNDEL_WERROR=ON \
	  -DPython_EXECUTABLE=$(BIN)/python -DCMAKE_CXX_COMPILER_LAUNCHER=$(CCACHE)

build-core: build/cpp/build.ninja
	cmake --build build/cpp --target roundel

build-tests: build/cpp/build.ninja
	cmake --build build/cpp --target roundel_tests

test-cpp: build-tests
	build/cpp/tests/cpp/roundel_tests --gtest_brief=1

test: system-packages build build-oldest $(VENV)/.models test-cpp
	$(BIN)/python $(PYTEST) -m "not exhaustive"
	$(OLDEST_PYTHON) $(PYTEST) --oldest -m "oldest and not exhaustive"

test-all: system-packages build build-oldest $(VENV)/.models test-cpp
	$(BIN)/python $(PYTEST)
	$(OLDEST_PYTHON) $(PYTEST) --oldest

# The fuzzers share the first build's objects.
build/address/build.ninja: SANITIZERS = address,undefined,fuzzer-no-link
build/thread/build.ninja: SANITIZERS = thread
build/address/build.ninja build/thread/build.ninja: $(VENV)/.base
	@scripts/require googletest clang
	cmake -S . -B $(@D) -G Ninja -DROUNDEL_TESTS=ON -DROUNDEL_SANITIZE=$(SANITIZERS) \
	  -DCMAKE_CXX_COMPILER=$$(scripts/find-clang)

build-sanitized: build-address build-thread

build-address: build/address/build.ninja
	cmake --build build/address --target roundel_tests roundel_fuzz

build-thread: build/thread/build.ninja
	cmake --build build/thread --target roundel_tests

sanitize: sanitize-address sanitize-thread

sanitize-address sanitize-thread: sanitize-%: build-%
	build/$*/tests/cpp/roundel_tests --gtest_brief=1

fuzz: build-address
	for target in $(FUZZ_TARGETS); do \
	  echo "Fuzzing $$target"; \
	  ROUNDEL_FUZZ_TARGET=$$target build/address/tests/cpp/roundel_fuzz -seed=$(FUZZ_SEED) -runs=$(FUZZ_RUNS) \
	    -max_len=512 -len_control=0 -timeout=120 -artifact_prefix=build/$$target- 2>build/fuzz.log || \
	    { tail -n 60 build/fuzz.log; exit 1; }; \
	done

chaos: build
	@scripts/require sshd namespaces
	CHAOS_SEEDS=$(CHAOS_SEEDS) $(BIN)/python -m pytest tests/python/faults/test_faults.py::test_chaos
	ELASTIC_SEEDS=$(ELASTIC_SEEDS) $(BIN)/python -m pytest -n 4 tests/python/faults/test_elastic_chaos.py

soak: build
	SOAK_COLLECTIVES=1000000 $(BIN)/python -m pytest tests/python/faults/test_endurance.py

test-versions: $(VENV)/.requirements
	scripts/check-versions $(VERSIONS)

dist: $(VENV)/.requirements
	scripts/make-dist

check-packages: dist
	@scripts/require git
	scripts/check-install
	scripts/check-cpp-package

bench: build build-oldest $(VENV)/.models
	@scripts/require java sshd namespaces etcd benchmark
	scripts/install-peers
	cmake -S . -B build/bench -G Ninja -DCMAKE_BUILD_TYPE=Release -DROUNDEL_BENCHMARKS=ON \
	  -DCMAKE_CXX_COMPILER_LAUNCHER=$(CCACHE)
	cmake --build build/bench --target roundel_crowd roundel_kernels roundel_projection
	$(BIN)/python benchmarks/run.py --oldest $(OLDEST) $(BENCH_ARGS)

lint: build build/cpp/build.ninja
	@scripts/require benchmark
	ruff check .
	ruff format --check .
	lint-imports --no-cache --no-logo
	scripts/check-includes
	scripts/check-stubs
	mypy
	clang-format --dry-run --Werror $(CXX_FILES)
	cmake --build build/cpp --target build.ninja
	find src tests/cpp -name '*.cpp' | xargs -P $(shell nproc) -n 1 clang-tidy --quiet -p build/cpp
	clang-tidy --quiet benchmarks/cpp/*.cpp examples/cpp/*.cpp -- -std=c++20 -Iinclude -Isrc -Itests/cpp

format: $(VENV)/.requirements
	ruff check --fix-only --quiet .
	ruff format --quiet .
	clang-format -i $(CXX_FILES)

docs: build
	$(BIN)/python scripts/api_reference.py

clean:
	rm -rf build dist $(VENV)
