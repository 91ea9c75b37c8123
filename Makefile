PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test quick lint install models

demo: $(VENV)/.installed
	$(BIN)/raytrain demo

test: install
	$(BIN)/pytest -m "not ray" --numprocesses 2
	$(BIN)/pytest -m ray

quick: install
	$(BIN)/pytest -m "not ray and not slow" --numprocesses 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# One test fine-tunes this model, and skips without it.
models: install
	$(BIN)/hf download distilbert/distilgpt2 config.json model.safetensors tokenizer.json tokenizer_config.json >/dev/null

install: $(VENV)/.installed-dev

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[video]"
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@ $(VENV)/.installed
