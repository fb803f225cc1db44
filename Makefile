VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test docs

demo: $(VENV)/.installed
	$(BIN)/initcheck run configs/mlp.yaml
	$(BIN)/initcheck run configs/broken_tiny_weights.yaml; test $$? -eq 1
	$(BIN)/initcheck suggest --activation tanh

test: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest

docs: $(VENV)/.installed
	$(BIN)/python -c "from initcheck.report.manual import markdown; print(markdown(), end='')" > docs/rules.md
	$(BIN)/initcheck schema > docs/spec.schema.json
	$(BIN)/python docs/screenshot.py

$(BIN)/pip:
	python3 -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet -e ".[dev]"
	touch $@ $(VENV)/.installed
