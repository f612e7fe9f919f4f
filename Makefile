# Each target makes and fills .venv itself. Pass a script's flags as ARGS="--seed 1".
PYTHON ?= python3
ARGS ?=
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint docs bench tutorials install-check

demo: .venv/.has-demo
	$(BIN)/python tutorials/dqn_cartpole.py $(ARGS)

test: lint docs
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.has-dev
	$(BIN)/mkdocs build --strict --quiet

bench: .venv/.has-demo
	$(BIN)/python benchmarks/run.py $(ARGS)

# Installs what the other scripts in tutorials/ need.
tutorials: .venv/.has-tutorials

install-check: .venv/.has-dev
	$(BIN)/python .ci/install_check.py

# torch goes in first and by its exact version, so that no other package picks a different build.
.venv/.has-%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable ".[$*]"
	touch $@
