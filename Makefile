PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Write a Python function that checks whether a word is a palindrome, and show how to call it.
BIN := .venv/bin
INSTALL := $(BIN)/pip install --constraint requirements/constraints.txt
PYTEST := python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
CSRC := litert_executor/backends/cpu/csrc
KERNEL := $(wildcard $(CSRC)/*.[ch] $(CSRC)/*/*.[ch])
QUICK := speculation text structured replies server engine conversations executor test_api.py test_guest.py
# What depends on LiteRT's release, but for Qualcomm's compiler, which does not run on the newest.
ON_NEWEST := $(addprefix backends/test_,dispatch.py fused_graphs.py logs.py vendors.py weight_cache.py) executor npu test_guest.py
KERNEL_TESTS := $(addprefix tests/backends/test_,attention.py linear.py mixers.py pool.py rowwise.py)
ARM_TOOLS := build/arm/host/bin
EXPORTER := .venv/exporter/.installed
LM_EVAL := .venv/lm_eval/.installed
SPECULATORS := .venv/speculators/.installed
NEWEST := .venv/newest/.installed
packages_of = $$($(1)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

# Tests start hundreds of processes, each of which would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-newest test-chips test-extended test-arm fuzz lint bench arm-python wheels

demo: .venv/.convert
	@$(BIN)/litert-executor generate "$(MODEL)" "$(PROMPT)"

test: .venv/.dev $(EXPORTER) $(LM_EVAL) $(SPECULATORS)
	$(BIN)/$(PYTEST) $(ARGS)

test-quick: .venv/.dev
	$(BIN)/$(PYTEST) -m "not slow and not thorough" $(wildcard $(addprefix tests/,$(QUICK)))

test-newest: $(NEWEST)
	.venv/newest/bin/$(PYTEST) -k "not SM8650" $(addprefix tests/,$(ON_NEWEST)) $(ARGS)

test-chips: .venv/.dev $(SPECULATORS)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 -m chips

test-extended: .venv/.dev $(EXPORTER) $(SPECULATORS) arm-python
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 -m extended

# qemu's max has every instruction set.
test-arm: .venv/.dev arm-python
	QEMU_CPU=max $(BIN)/pytest $(KERNEL_TESTS) \
	  --cross-compiler $(ARM_TOOLS)/aarch64-conda-linux-gnu-gcc --emulator $(ARM_TOOLS)/qemu-execve-aarch64
	$(BIN)/pytest tests/arm -m "extended and not slow"

fuzz: .venv/.fuzz
	$(BIN)/python -m tests.fuzz

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(CC) -std=c11 -O3 -Wall -Wextra -Werror -shared -fPIC -I $(CSRC) -o /dev/null $(filter %.c,$(KERNEL))

bench: .venv/.dev $(EXPORTER)
	$(BIN)/python -m benchmarks decoding --model "$(MODEL)" --peers LiteRT-LM --rounds 1 --results build/benchmarks/results

# The script knows which of its steps are out of date. It takes LiteRT's release from .venv, if that has one.
arm-python: | $(BIN)/pip
	$(BIN)/python -m tools.arm_python build/arm

wheels: | $(BIN)/pip
	$(BIN)/python -m tools.wheels

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv

.venv/.convert: pyproject.toml setup.py tools/compiler.py $(KERNEL) | $(BIN)/pip
	$(INSTALL) -e ".[convert]"
	@touch $@

.venv/.dev: pyproject.toml setup.py tools/compiler.py $(KERNEL) | $(BIN)/pip
	$(INSTALL) -e ".[convert,dev,images,intel,plot,plugin,qualcomm,serve]"
	@touch $@ .venv/.convert

.venv/.fuzz: .venv/.dev
	$(BIN)/pip install -e ".[fuzz]"
	@touch $@

# An environment that has the releases of requirements/NAME.txt, and sees every other package in .venv.
.venv/%/.installed: requirements/%.txt .venv/.dev
	$(BIN)/python -m venv --clear --without-pip $(@D)
	echo "import site; site.addsitedir('$(call packages_of,$(BIN))')" > "$(call packages_of,$(@D)/bin)/outer.pth"
	$(@D)/bin/python -m pip install --no-warn-conflicts $(PIP_FLAGS) -r $<
	@touch $@

$(SPECULATORS): private PIP_FLAGS := --no-deps
