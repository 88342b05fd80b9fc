PYTHON ?= python3
BIN := .venv/bin
BENCH_BIN := .venv-bench/bin

.PHONY: demo test lint bench constraints

demo: .venv/.ready
	$(BIN)/fedpoint train

test: lint
	$(BIN)/pytest -n 2

lint: .venv/.ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# For example: make bench ARGS="tabular mlp --json results.json"
bench: .venv-bench/.ready
	$(BENCH_BIN)/python -m benchmarks $(ARGS)

# Pins what .venv holds. Run it after adding or upgrading a package there.
constraints:
	$(BIN)/python -m pip list --format=freeze --exclude-editable --exclude pip \
		| sed 's/+.*//' | grep -Eiv '^(nvidia-|cuda-|triton=)' > constraints.new
	mv constraints.new constraints.txt

define create-environment
@$(PYTHON) -c 'import sys; sys.exit("fedpoint needs Python 3.15 or later: set PYTHON." if sys.version_info < (3, 15) else 0)'
$(PYTHON) -m venv $(@D)
endef

.venv/.ready: pyproject.toml constraints.txt
	$(create-environment)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev,flower]'
	touch $@

# The peers get an environment of their own, with the same PyTorch.
# pfl runs on a later Python than it declares, and without dp-accounting's dm-tree, which does not build there.
.venv-bench/.ready: pyproject.toml constraints.txt benchmarks/requirements.txt
	$(create-environment)
	$(BENCH_BIN)/python -m pip install --quiet $$(grep '^torch==' constraints.txt) \
		--requirement benchmarks/requirements.txt --editable .
	$(BENCH_BIN)/python -m pip install --quiet --ignore-requires-python --no-deps pfl==0.6.0 dp-accounting==0.5.1
	touch $@
