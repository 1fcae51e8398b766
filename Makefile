# Installs into the active virtual environment, or else into .venv. A torch that is already there is left alone.
VENV ?= $(or $(VIRTUAL_ENV),.venv)
PYTHON = $(VENV)/bin/python
# The torch that a new environment gets: the one that the tests are run on, or the last for an older Python.
TORCH ?= torch<=2.16.0
# The libraries' floors have no builds for a new Python.
OLDEST_PYTHON ?= python3.10

.PHONY: demo install test lint gpu-check floors

demo: install
	$(PYTHON) finetune.py configs/small.py

# pip is asked every time. It is quick when all is there, and it mends an environment that holds a wrong version.
install: $(PYTHON)
	@$(PYTHON) -m pip show -q torch 2>/dev/null || $(PYTHON) -m pip install -q "$(TORCH)"
	$(PYTHON) -m pip install -q -r requirements.txt

test: $(VENV)/.nanosft-test
	$(PYTHON) -m pytest -q -n 2

lint: $(VENV)/.nanosft-test
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy

gpu-check: install
	$(PYTHON) bench/gpu_check.py

# transformers 5 needs a newer huggingface_hub than our floor.
floors:
	$(OLDEST_PYTHON) -m venv .venv-floors
	sed -E 's/>=([0-9.]+),<[0-9]+/==\1/' requirements.txt > .venv-floors/floors.txt
	.venv-floors/bin/python -m pip install -q -r .venv-floors/floors.txt torch==2.9.1 transformers==4.55.4 ".[test]"
	.venv-floors/bin/python -m pytest -q -n 2

$(PYTHON):
	python3 -m venv $(VENV)

$(VENV)/.nanosft-test: requirements.txt pyproject.toml | install
	$(PYTHON) -m pip install -q ".[test]"
	touch $@
