PYTHON ?= python3
BIN := .venv/bin
# The release that the project is developed with; the package itself accepts a range.
TORCH := torch==2.13.0

.PHONY: demo test lint system-packages

demo: .venv/demo-ready
	$(BIN)/sl-tracker demo

test: lint system-packages
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

system-packages:
	@sh .ci/system-packages

.venv/demo-ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH) --editable .
	touch $@

.venv/dev-ready: .venv/demo-ready
	$(BIN)/pip install --quiet $(TORCH) --editable ".[dev]"
	touch $@
