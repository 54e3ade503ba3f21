PYTHON ?= python3
BIN := .venv/bin
# The release that the project is developed with; the package itself accepts a range.
TORCH := torch==2.13.0
# The oldest MLflow that pyproject.toml accepts. It cannot open a database with a newer SQLAlchemy.
OLDEST := "mlflow[auth]==2.22.0" "sqlalchemy<2.1"

.PHONY: demo quick test test-oldest lint system-packages

demo: .venv/demo-ready
	$(BIN)/sl-tracker demo

# An answer in under a minute: no training, no browser, and not mypy, which is slow the first time.
quick: .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist loadfile -q tests/points tests/fitting tests/scores tests/planning tests/analysis \
		tests/test_numerics.py tests/test_structure.py --ignore tests/points/test_exports.py --ignore tests/scores/test_predict.py

test: .venv/dev-ready .venv/torchtitan/ready
	$(MAKE) -j2 lint test-oldest
	$(BIN)/pytest -n 2 --dist loadfile

test-oldest: .venv-oldest/ready system-packages
	.venv-oldest/bin/pytest -W ignore::DeprecationWarning tests/publishing/test_stores.py tests/spool/test_address.py

lint: .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

system-packages:
	@sh .ci/system-packages

.venv/demo-ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH) --editable ".[torch]"
	touch $@

.venv/dev-ready: .venv/demo-ready
	$(BIN)/pip install --quiet $(TORCH) --editable ".[dev]"
	touch $@

.venv/torchtitan/ready: tests/callbacks/torchtitan-requirements.txt .venv/demo-ready
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) --requirement $<
	touch $@

.venv-oldest/ready: pyproject.toml
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet $(OLDEST) hypothesis psycopg2-binary pytest --editable .
	touch $@
