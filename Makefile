# Every target needs only Python 3.11 or newer, and installs the rest into .venv.
PYTHON ?= python3
PYTEST_FLAGS ?=
BIN := .venv/bin

# pip can settle on an older ExecuTorch, and is slow over torch's many files.
INSTALL = $(BIN)/uv pip install --python $(BIN)/python --compile-bytecode executorch==1.6.0

.PHONY: demo test lint bench clean
.PRECIOUS: .venv/with-%

demo: .venv/installed
	$(BIN)/python examples/filter.py

test: .venv/with-test
	$(BIN)/python -m pytest $(PYTEST_FLAGS)

lint: .venv/with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/with-bench
	$(BIN)/python -m benchmarks

clean:
	rm -rf .venv .venv-oldest build dist *.egg-info

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/installed: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable .
	touch $@

.venv/with-%: pyproject.toml | $(BIN)/uv
	$(INSTALL) --editable ".[$*]"
	touch $@ .venv/installed
