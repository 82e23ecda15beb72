PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Write a Python function that checks whether a word is a palindrome, and show how to call it.
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
KERNEL := $(wildcard litert_executor/runtime/cpu/*.[ch])
QUICK := drafters text replies server engine conversations executor test_api.py test_guest.py

# Tests start hundreds of processes, each of which would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-chips test-extended lint bench

demo: .venv/.convert
	@$(BIN)/litert-executor generate "$(MODEL)" "$(PROMPT)" --max-tokens 200

test: .venv/.dev
	$(PYTEST)

test-quick: .venv/.dev
	$(PYTEST) -m "not slow and not thorough" $(addprefix tests/,$(QUICK))

test-chips: .venv/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 -m chips

test-extended: .venv/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 -m extended

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(CC) -std=c11 -O3 -Wall -Wextra -Werror -shared -fPIC -o /dev/null $(filter %.c,$(KERNEL))

bench: .venv/.dev
	$(BIN)/python -m benchmarks.decoding --model "$(MODEL)" --peers LiteRT-LM

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv

.venv/.convert: pyproject.toml $(KERNEL) | $(BIN)/pip
	$(BIN)/pip install -e ".[convert]"
	@touch $@

.venv/.dev: pyproject.toml $(KERNEL) | $(BIN)/pip
	$(BIN)/pip install -e ".[convert,dev,intel,plot,plugin,qualcomm,serve]"
	@touch $@ .venv/.convert
