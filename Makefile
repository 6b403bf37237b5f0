# Needs only Python 3.11 or newer. Choose another with `make PYTHON=python3.13 ...`.
PYTHON ?= python3
UV := .tools/bin/uv
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo lab test test-long test-installs lint bench setup

demo: $(READY)
	@$(BIN)/nodeops demo

lab: $(READY)
	@$(BIN)/nodeops sandbox -- nodeops lab

test: $(READY)
	$(BIN)/pytest -q -n 3 -m "not long and not install"

test-long: $(READY)
	$(BIN)/pytest -q -n 3 --dist loadgroup -m long

test-installs: $(READY)
	$(BIN)/pytest -q -n 2 -m install

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	PYTHONPATH=tests $(BIN)/python -m benchmarks $(ARGS)

setup: $(READY)

$(READY): pyproject.toml uv.lock | $(UV)
	UV_PROJECT_ENVIRONMENT=$(VENV) $(UV) sync --quiet --frozen --all-extras \
		--python "$$($(PYTHON) -c 'import sys; print(sys.executable)')"
	@touch $@

$(UV):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "nodeops needs Python 3.11 or newer, and '$(PYTHON) --version' says: $$($(PYTHON) --version 2>&1)" >&2; \
		echo "Install one and name it, as in: make PYTHON=python3.12 demo. Or, with uv: uv run nodeops demo" >&2; \
		exit 1; }
	@echo "Setting up in $(VENV); this happens once." >&2
	@$(PYTHON) -m venv .tools
	@.tools/bin/python -m pip install --quiet --disable-pip-version-check uv
