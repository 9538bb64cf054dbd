PYTHON ?= python3
BIN := .venv/bin
OLDEST := .tools/oldest
OLDEST_PYTHON ?= python3.12
GPU_PYTHON ?= $(or $(wildcard $(BIN)/python),$(PYTHON))

.PHONY: install demo test test-quick test-oldest test-gpu lint bench bench-gpu bench-quality

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/hptune demo

# The tests start hundreds of processes, each of which would compile hptune anew under PYTHONDONTWRITEBYTECODE.
# Many of them wait for a lease or a server, so two cores keep three test processes busy.
test: install
	$(BIN)/python -m compileall -q hptune
	$(BIN)/pytest -n 3 --dist loadgroup

test-quick: install
	$(BIN)/python -m compileall -q hptune
	$(BIN)/pytest -n 2 --dist loadgroup -m "not slow"

# torch's oldest supported release has no CPU build on PyPI, so this downloads several GB.
test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/python -m compileall -q hptune
	$(OLDEST)/bin/pytest -n 2 --dist loadgroup -m "not slow"
	$(OLDEST)/bin/pytest -n 2 -m slow tests/training/test_fastpath.py tests/training/test_memory.py tests/devices

$(OLDEST)/installed: pyproject.toml constraints-oldest.txt
	$(OLDEST_PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --constraint constraints-oldest.txt --editable ".[dev]"
	touch $@

# The two GPU targets need no network. Without .venv they use the machine's own Python, with its build of torch.
test-gpu:
	$(GPU_PYTHON) -m pytest tests/devices

bench-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks.speed

bench-quality: install
	$(BIN)/python -m benchmarks.quality $(ARGS)
