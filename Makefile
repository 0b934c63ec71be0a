PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
EXTRAS := dev,docs,serve,prune,dicom,parquet,heic,tensorboard,mlflow,wandb
PLUGIN := plugins/visionkit-example
VENV := .venv/.python-$(PYTHON_VERSION)
CHECK_VERSION := -c 'import sys; sys.exit(not sys.version.startswith("$(PYTHON_VERSION)."))' 2>/dev/null

.PHONY: demo test test-plugin test-light lint docs

# Each demo writes to a new directory, so that no existing run is overwritten.
demo: .venv/.base
	@n=1; while [ -e runs/demo-$$n ]; do n=$$((n + 1)); done; \
	echo "visionkit train digits --out runs/demo-$$n"; \
	$(BIN)/python -m visionkit train digits --out runs/demo-$$n

test: lint test-plugin
	$(BIN)/python -m pytest -n 2 --dist worksteal

# Install the plugin outside .venv, so that the library's tests do not discover it.
test-plugin: .venv/.dev
	site=$$(mktemp -d) && trap 'rm -rf "$$site"' EXIT && \
	$(BIN)/python -m pip install -q --no-index --no-deps --no-build-isolation --target "$$site" ./$(PLUGIN) && \
	PYTHONPATH="$$site" $(BIN)/python -m pytest -q $(PLUGIN)

# This target creates a new virtual environment, so it requires a package index.
test-light: .venv/.dev
	$(BIN)/python -m pytest -q install/light

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff check --preview --select PLW1514 visionkit  # without `encoding`, Windows uses the locale's code page
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# -E rereads every page, so that cached pages also emit their warnings.
docs: .venv/.dev
	$(BIN)/python -m sphinx -E -W --keep-going -q docs docs/_build
	$(BIN)/python -m pytest -q docs/test_search.py
	@echo "Docs: docs/_build/index.html"

# Recreate .venv if it is incomplete or has a different Python version.
$(VENV):
	@if $(BIN)/python $(CHECK_VERSION) && [ -x $(BIN)/pip ]; then :; \
	elif $(PYTHON) $(CHECK_VERSION); then $(PYTHON) -m venv --clear .venv; \
	elif command -v uv >/dev/null; then uv venv --clear --seed --python $(PYTHON_VERSION) .venv; \
	else echo "visionkit needs Python $(PYTHON_VERSION), and $(PYTHON) is missing or another version. Install it from https://www.python.org/downloads/, or install uv (pipx install uv), which fetches it. Then run make again." >&2; exit 1; fi
	@touch $@

.venv/.base: pyproject.toml $(VENV)
	@echo "Installing into .venv. The first time, PyTorch takes a few minutes."
	$(BIN)/python -m pip install -q -e .
	@touch $@

.venv/.dev: pyproject.toml $(VENV)
	@echo "Installing into .venv, with the development tools."
	$(BIN)/python -m pip install -q -e ".[$(EXTRAS)]"
	@touch $@ .venv/.base
