# Installs into the active virtual environment, or else into .venv. A torch that is already there is left alone.
VENV ?= $(or $(VIRTUAL_ENV),.venv)
PYTHON = $(VENV)/bin/python
# The torch that a new environment gets: the one that the tests are run on.
TORCH ?= torch==2.13.0

.PHONY: demo test lint

demo: $(VENV)/.nanosft
	$(PYTHON) finetune.py configs/small.py

test: $(VENV)/.nanosft-test
	$(PYTHON) -m pytest -q -n 2

lint: $(VENV)/.nanosft-test
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

$(PYTHON):
	python3 -m venv $(VENV)

$(VENV)/.nanosft: requirements.txt | $(PYTHON)
	$(PYTHON) -c "import torch" 2>/dev/null || $(PYTHON) -m pip install -q "$(TORCH)"
	$(PYTHON) -m pip install -q -r requirements.txt
	touch $@

$(VENV)/.nanosft-test: $(VENV)/.nanosft pyproject.toml
	$(PYTHON) -m pip install -q ".[test]"
	touch $@
