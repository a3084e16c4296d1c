# Each target installs what it needs: system packages, then .venv, then the package.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

CXX_SOURCES := $(shell find csrc -name '*.cc' -o -name '*.cu' -o -name '*.h')
CXX_TESTS := $(shell find tests -name '*.cc')
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check
BUILD := $(INSTALL) --no-build-isolation --no-deps -Cbuild-dir=build/release --editable . \
	-Ccmake.define.SSDTABLE_EMULATOR=ON
# torch's idle threads would otherwise spin on the other workers' cores.
PARALLEL := env OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal
# eatmydata skips the wait for each sync, as the tests of power cuts simulate the disk anyway.
# `make stress` keeps the waits, so that its kills also fall inside them.
UNSYNCED := eatmydata $(PARALLEL)
# What `make test` leaves to `make test-long`: other packages, whole programs, crashes and damage.
LONG := tests/durability tests/examples tests/fbgemm tests/torchrec tests/transformers \
	tests/cache/test_memory.py tests/formats/test_resuming.py tests/nn/test_replicas.py
# What runs a second time, on a stand-in for a GPU.
STAND_IN := tests/gpu tests/kernels tests/optim tests/nn/test_pooling.py tests/nn/test_serving.py \
	tests/cache/test_host_tier.py tests/cache/test_table_cache.py tests/cache/test_planners.py \
	-k 'not precision and not frequent and not rewrite_nothing'

.PHONY: demo wheel test-wheel test stress sanitize fuzz bench lint format build system clean
.PHONY: test-long test-oldest test-gpu bench-gpu gpu-wheels
.NOTPARALLEL:

demo: build
	$(BIN)/python examples/train_dlrm.py

test: build .venv/dev
	$(UNSYNCED) $(addprefix --ignore=,$(LONG))

# The packages of tests/models are installed apart from the environment.
test-long: build .venv/models
	@scripts/system-packages fio
	PYTHONPATH=$(CURDIR)/.venv/packages $(UNSYNCED) tests/models $(LONG) \
		benchmarks --toy --benchmark-disable
	$(UNSYNCED) --device=standin $(STAND_IN)

test-oldest: system
	@scripts/system-packages eatmydata
	scripts/test-oldest

# An sdist, and a wheel that bundles RocksDB, in dist/.
wheel: build .venv/dev
	scripts/wheel

test-wheel: wheel
	scripts/test-wheel

# These use the environment of PYTHON, which has torch for CUDA, and add nothing to it.
test-gpu bench-gpu:
	scripts/$@ "$(PYTHON)" "$(FOLDER)" "$(WHEELS)"

# What those two need on a machine with no network, whose Python is PYTHON_VERSION.
gpu-wheels:
	scripts/gpu-wheels "$(PYTHON)" "$(or $(WHEELS),build/wheels)" "$(PYTHON_VERSION)" $(WITHOUT)

stress: build .venv/dev
	$(PARALLEL) --stress --timeout=0 -rP --durations=10 tests/durability tests/store/test_reader.py \
		tests/cache/test_directory.py tests/formats/test_bad_files.py tests/torchrec/test_damage.py \
		tests/formats/test_other_writers.py tests/nn/test_same_numbers.py tests/store/test_updates.py

sanitize: build .venv/dev
	scripts/sanitize address,undefined asan
	scripts/sanitize thread tsan

# FUZZ has libFuzzer's arguments. CI passes a seed and a number of runs.
FUZZ ?= -max_total_time=1200
fuzz: build
	@scripts/system-packages clang libclang-rt-dev
	scripts/fuzz $(FUZZ)

# FOLDER is on the disk to measure. Run it with nothing else running.
FOLDER ?= .
bench: build .venv/dev
	@scripts/system-packages fio linux-source
	$(BIN)/pytest benchmarks --folder="$(FOLDER)" --timeout=0 --capture=no --benchmark-quiet

lint: build .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES) $(CXX_TESTS)
ifndef CI  # there, the first build is the strict one
	@$(BUILD) -Ccmake.define.SSDTABLE_STRICT=ON
endif

format: build .venv/dev
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format --quiet
	$(BIN)/python -m scripts.reference > docs/api.md
	@$(BIN)/clang-format -i $(CXX_SOURCES) $(CXX_TESTS)

build: .venv/built

system:
	@scripts/system-packages g++ librocksdb-dev libxxhash-dev python3-dev python3-venv

.venv/base: requirements.txt | system
	$(PYTHON) -m venv .venv
	@echo "Installing Python packages into .venv"
	@$(INSTALL) --upgrade 'pip>=23.1'
	@$(INSTALL) -r requirements.txt
	@touch $@

.venv/dev: requirements-dev.txt .venv/base
	@scripts/system-packages eatmydata
	@$(INSTALL) -r requirements-dev.txt
	@$(INSTALL) --no-deps torchrec==1.8.0
	@touch $@

.venv/models: requirements-models.txt .venv/dev
	@$(INSTALL) --no-deps --no-compile --upgrade --target .venv/packages -r requirements-models.txt
	@touch $@

.venv/built: .venv/base pyproject.toml CMakeLists.txt $(wildcard cmake/*) $(CXX_SOURCES) | system
	@echo "Building the extension"
	@$(BUILD) -Ccmake.define.SSDTABLE_STRICT=$(if $(CI),ON,OFF)
	@touch $@

clean:
	rm -rf .venv build dist
