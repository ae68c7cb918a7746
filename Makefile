PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# The tests start Python hundreds of times, and those runs write no byte code. This writes it for them.
WITH_BYTE_CODE := $(BIN)/python -m compileall -q pytest_policyeval && PYTHONDONTWRITEBYTECODE=
PYTEST := $(WITH_BYTE_CODE) $(BIN)/pytest -n 2

.PHONY: setup demo test test-fast test-all coverage lint docs bench bench-all gpu-check

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

demo: setup
	$(BIN)/pytest examples/cartpole --policy=examples/cartpole/new.pt --compare=examples/cartpole/old.pt

# An independent reader for the recordings. Its test skips without it.
tests/support/mcap_reader/node_modules: tests/support/mcap_reader/package.json
	if command -v npm; then cd tests/support/mcap_reader && npm install --no-package-lock --no-audit --no-fund; fi

test: setup tests/support/mcap_reader/node_modules
	$(PYTEST)

test-fast: setup
	$(PYTEST) -m "not (slow or starts_pytest or browser or ray or ssh or warp)"

test-all: setup tests/support/mcap_reader/node_modules
	$(PYTEST) -m ""

# TESTS narrows the run, as in `make coverage TESTS=tests/gates`.
coverage: setup tests/support/mcap_reader/node_modules
	$(BIN)/coverage erase
	$(WITH_BYTE_CODE) $(BIN)/coverage run -m pytest -n 2 $(TESTS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage html --quiet
	$(BIN)/coverage report

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/mkdocs build --strict

# These would shuffle and slow the runs that are timed.
bench bench-all: export PYTEST_ADDOPTS = -p no:randomly -p no:pytest_cov -p no:rerunfailures

bench: setup
	$(BIN)/python -m pip install --quiet -c constraints.txt envpool
	$(BIN)/python benchmarks/throughput.py

bench-all: bench
	$(BIN)/python benchmarks/workers.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/early_verdict.py
	$(BIN)/python benchmarks/growth.py
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/spot_check.py
	$(BIN)/python benchmarks/hardware.py
	$(BIN)/python benchmarks/conditions.py
	$(BIN)/python benchmarks/server.py
	$(BIN)/python benchmarks/verdicts.py
	$(BIN)/python benchmarks/error_rates.py
	$(BIN)/python benchmarks/envelopes.py
	$(BIN)/python benchmarks/search.py
	$(BIN)/python benchmarks/checkpoints.py
	$(BIN)/python benchmarks/checkpoint_memory.py
	$(BIN)/python benchmarks/red_gate.py

# This needs a build of torch with CUDA in .venv.
gpu-check: setup
	$(BIN)/python benchmarks/gpu_check.py
