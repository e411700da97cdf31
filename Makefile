# Every target sets up .venv first, and repeats a step only when its inputs have changed.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check

PACKAGES := cli pipelines core kernels
NATIVE := CMakeLists.txt $(shell find kernels -name '*.cpp' -o -name '*.cu' -o -name '*.h' -o -name '*.cmake')

.PHONY: demo test test-all baseline lint bench gpu-check sanitize arm-check install

demo: install
	$(BIN)/python -m chroma3d.cli.demo

# A process for each core. Idle OpenMP threads must sleep, or they take the other processes' time.
PYTEST := OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

test: install $(VENV)/.dev
	$(PYTEST) -m "not slow"

test-all: install $(VENV)/.dev
	$(PYTEST)

# Builds a release beside this checkout, to compare outputs and speed with.
RELEASE ?= 032ff84
BASELINE ?= ../chroma3d-$(RELEASE)
baseline:
	test -d $(BASELINE) || git clone --quiet --no-checkout . $(BASELINE)
	git -C $(BASELINE) checkout --quiet $(RELEASE)
	$(MAKE) -C $(BASELINE) install

lint: install $(VENV)/.dev $(PACKAGES:%=.mypy-path/chroma3d/%)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python benchmarks/slicing.py
	$(BIN)/python benchmarks/sift.py
	$(BIN)/python benchmarks/rasterizing.py
	$(BIN)/python benchmarks/end_to_end.py

# Stops at once without a GPU, our CUDA kernels or gsplat's, as their tests would only be skipped.
gpu-check: install $(VENV)/.dev
	$(BIN)/wild3r doctor
	$(BIN)/python -c 'from chroma3d.kernels.rasterize.cuda import why_no_gsplat; raise SystemExit(why_no_gsplat())'
	$(BIN)/python -c 'from chroma3d.kernels.backends import cuda_status; s = cuda_status(); raise SystemExit(None if s.usable else s.reason)'
	$(BIN)/pytest -k "cuda or gpu"
	$(BIN)/python benchmarks/slicing.py
	$(BIN)/python benchmarks/rasterizing.py --device cuda
	$(BIN)/python benchmarks/feedforward.py --device cuda

sanitize: $(VENV)/.dev
	tools/sanitize.sh

arm-check: $(VENV)/.dev
	tools/arm_check.sh

install: $(VENV)/.kernels

$(VENV)/.torch:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python tools/install.py torch
	@touch $@

$(VENV)/.dependencies: pyproject.toml $(VENV)/.torch
	$(BIN)/python tools/install.py dependencies
	@touch $@

$(VENV)/.dev: $(VENV)/.dependencies
	$(BIN)/python tools/install.py dev
	@touch $@

# Without build isolation the paths in build/ stay valid, so only changed sources are compiled again.
$(VENV)/.kernels: $(VENV)/.dependencies $(NATIVE)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) install --no-build-isolation --no-deps --editable .
	@[ "$$(uname)" != Darwin ] || $(BIN)/chroma doctor --fix  # two OpenMP runtimes would abort
	@touch $@

# mypy cannot follow the mapping from these folders to chroma3d.*, so it gets links.
.mypy-path/chroma3d/%:
	mkdir -p $(@D)
	ln -sfn ../../$* $@
