VERSION := $(file < .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin

.PHONY: run test test-fast lint docs setup

run: setup
	$(BIN)/hpcsim run bmode-quick --out runs/bmode-quick

test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup

test-fast: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadgroup -m "not slow"

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/mkdocs build --strict
	@echo "The manual is in build/docs/index.html"

setup: .venv/installed

.venv/installed: pyproject.toml .python-version
	@$(PYTHON) -V 2>/dev/null | grep -qF "Python $(VERSION)." || { \
		echo "hpcsim needs Python $(VERSION), since healpy has no build for a later one, and $(PYTHON) is not that."; \
		echo "Install it (uv python install $(VERSION)), or name it: make PYTHON=/path/to/python$(VERSION)"; \
		exit 1; }
	@$(BIN)/python -V 2>/dev/null | grep -qF "Python $(VERSION)." || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/hpcsim build-horovod || echo "Carrying on without Horovod: one process will train."
	touch $@
