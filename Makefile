PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-ray test-rest quick lint install models

demo: $(VENV)/.installed
	$(BIN)/raytrain demo

# The Ray tests run one at a time, because each starts dozens of processes. They often wait, so the other tests run
# beside them, at a lower priority.
test: install
	@$(MAKE) --no-print-directory --jobs=2 --output-sync=target --keep-going test-ray test-rest

test-ray: install
	$(BIN)/pytest -m ray

test-rest: install
	nice -n 5 $(BIN)/pytest -m "not ray"

# A process that runs out of tests takes some from the other, so a few long tests do not leave it idle.
quick: install
	$(BIN)/pytest -m "not ray and not slow" --numprocesses 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Some tests use this model and this tokenizer with its chat template, and skip without them.
models: install
	$(BIN)/hf download distilbert/distilgpt2 config.json model.safetensors tokenizer.json tokenizer_config.json >/dev/null
	$(BIN)/hf download HuggingFaceTB/SmolLM2-135M-Instruct config.json tokenizer.json tokenizer_config.json >/dev/null

install: $(VENV)/.installed-dev

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[video]"
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@ $(VENV)/.installed
