PYTHON ?= python3
BIN = .venv/bin
# With bytecode kept, whatever the environment says, tests are collected in half the time.
PYTEST = PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2
BY_FILE = --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-fast bytecode test-gpu gpu-report lint docs bench

demo: .venv/demo.done
	$(BIN)/python examples/digits.py

test: bytecode
	$(PYTEST) $(BY_FILE)
	$(PYTEST) --pretend-device

test-fast: bytecode
	$(PYTEST) $(BY_FILE) -m "not slow"

# Written first, since a test that limits the size of files could leave some cut short.
bytecode: .venv/test.done
	$(BIN)/python -m compileall -q trainlib

test-gpu: .venv/test.done
	$(BIN)/python -m pytest -m gpu

gpu-report:
	$(PYTHON) benchmarks/gpu_report.py $(ARGS)

lint: .venv/test.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy examples
	$(BIN)/lint-imports --no-cache

docs: .venv/test.done
	$(BIN)/mkdocs build --strict

bench: .venv/bench.done
	$(BIN)/python benchmarks/compare.py $(ARGS)

.venv/%.done: requirements/%.txt requirements/demo.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r $<
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation -e .
	touch $@
