# Every target builds .venv when it needs to. `make TARGET PYTHON=python` uses that interpreter's own
# packages instead, and installs none.

BASE_PYTHON ?= python3
PROTOS := $(wildcard proto/slotline/v1/*.proto)
# The commit of 0.1.0. Programs that were built from its .proto files must keep working.
RELEASED := 2b6face

ifeq ($(origin PYTHON),command line)
READY := build/path
export PYTHONPATH := $(CURDIR)/build/path$(if $(PYTHONPATH),:$(PYTHONPATH))
else
READY := .venv/installed
PYTHON := .venv/bin/python
endif

# Where the programs of PYTHON's packages are.
SCRIPTS = $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('scripts'))")
PROTOC = PATH="$(SCRIPTS):$$PATH" $(PYTHON) -m grpc_tools.protoc -I proto $(PROTOS) \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1)

NODE_MODULES := $(addsuffix /node_modules/.package-lock.json,examples/node tests/interop)

.PHONY: help install run test test-interop test-agents test-gpu soak bench bench-cpu bench-extraction bench-limits lint stubs build/path

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /make \1: /p' Makefile

install: $(READY) ## Build .venv, with the versions in constraints.txt

run: $(READY) ## Serve a model: [MODEL=name or folder] [ARGS="flags"]
	$(PYTHON) -m slotline.server serve $(if $(MODEL),"$(MODEL)") $(ARGS)

# The workers share the cores, so torch's idle threads must sleep and not spin. The tests start many
# servers, and without cached bytecode each would compile the project again.
test: $(READY) ## Run the tests that need only Python: [ARGS="pytest arguments"]
	OMP_WAIT_POLICY=PASSIVE PYTHONDONTWRITEBYTECODE= $(PYTHON) -m pytest -m "not gpu and not interop" \
		-n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder $(ARGS)

test-interop: $(READY) $(NODE_MODULES) ## Run the tests that need the programs in .ci/install
	OMP_WAIT_POLICY=PASSIVE $(PYTHON) -m pytest -m interop tests/interop $(ARGS)

test-agents: $(READY) build/agents/installed ## Run a tool loop with each agent library: [ARGS="LOOP ..."]
	OMP_WAIT_POLICY=PASSIVE $(PYTHON) -m tests.agents build/agents/bin/python $(ARGS)

# Compiling kernels takes most of the time, and the slow tests are neighbours, so workers take one at a time.
test-gpu: $(READY) ## Run the tests that need a GPU, and fail if there is none
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no CUDA device')"
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -m gpu -n auto --maxprocesses 14 --maxschedchunk 1 $(ARGS)

soak: $(READY) ## Put a server through 20,000 rough calls: [ARGS="--rounds N --seed N --model NAME"]
	OMP_WAIT_POLICY=PASSIVE $(PYTHON) -m tests.soak $(ARGS)

bench: $(READY) ## Measure the table of docs/performance.md on a GPU
	$(PYTHON) -m benchmarks.table $(ARGS)

bench-cpu: $(READY) ## Measure the CPU figures of docs/performance.md, beside transformers: [ARGS="PART ..."]
	$(PYTHON) -m benchmarks.cpu $(ARGS)

bench-extraction: $(READY) ## Count the right values extracted with and without a constraint: [ARGS="WAY ..."]
	$(PYTHON) -m benchmarks.extraction $(ARGS)

bench-limits: $(READY) ## Measure how rough calls stall a quiet stream, and how costs grow with each input
	$(PYTHON) -m benchmarks.stalls
	$(PYTHON) -m benchmarks.scaling

lint: $(READY) ## Check style, types, the contract, its stubs and the import direction
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	PATH="$(SCRIPTS):$$PATH" buf lint
	@mkdir -p build && git archive --output build/released.tar $(RELEASED) buf.yaml proto
	PATH="$(SCRIPTS):$$PATH" buf breaking --against build/released.tar
	@rm -rf build/stubs && mkdir -p build/stubs && $(call PROTOC,build/stubs)
	@diff -rq -x __pycache__ -x __init__.py -x py.typed -x '*.proto' build/stubs proto \
		|| { echo "The stubs are out of date: run make stubs"; exit 1; }
	$(PYTHON) -m pytest -q --noconftest tests/test_imports.py
	$(PYTHON) -m mypy

stubs: $(READY) ## Regenerate the Python stubs from the .proto files
	$(call PROTOC,proto)

.venv/installed: pyproject.toml constraints.txt
	@$(BASE_PYTHON) -c "import sys; sys.version_info >= (3, 11) or sys.exit('Slotline needs Python 3.11 or later: make BASE_PYTHON=python3.12')"
	test -x .venv/bin/pip || $(BASE_PYTHON) -m venv .venv
	.venv/bin/python -m pip install --constraint constraints.txt --editable ".[dev]"
	touch $@

build/agents/installed: tests/agents/requirements.txt
	$(BASE_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	touch $@

%/node_modules/.package-lock.json: %/package-lock.json
	cd $* && npm ci --ignore-scripts

# The checkout under its import names, with the metadata that the server reads its version from.
build/path:
	@mkdir -p $@/slotline $@/slotline-0.dist-info
	@ln -sfn ../../../client $@/slotline/client
	@ln -sfn ../../../server $@/slotline/server
	@ln -sfn ../../../proto/slotline/v1 $@/slotline/v1
	@sed -n 's/^version = "\(.*\)"/Version: \1/p; s/^name = "\(.*\)"/Name: \1/p' pyproject.toml \
		> $@/slotline-0.dist-info/METADATA
