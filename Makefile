PYTHON ?= python3
SCENARIO ?= positioning
# The package index of PyTorch's CPU builds omits about 3 GB of CUDA libraries. Used only when creating an environment.
TORCH_INDEX_URL ?=
BIN := .venv/bin

.PHONY: help install run test test-thorough test-slow test-compose lint format stubs bench bench-masking

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-14s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

install: .venv/installed ## Create .venv, as the other targets do when they need it

run: install ## Train SCENARIO with real processes; ARGS='--set rounds=10' changes settings
	@$(BIN)/cellfed run $(SCENARIO) $(ARGS)

test: install ## Run the tests; ARGS go to pytest
	$(BIN)/pytest -n auto $(ARGS)

test-thorough: install ## Run the tests that start many processes, or fuzz
	$(BIN)/pytest -n auto -m 'thorough and not slow' $(ARGS)

test-slow: install ## Run the tests that take minutes or need more programs
	$(BIN)/pytest -m slow -rs $(ARGS)

test-compose: install ## Test docker-compose.yml on real containers
	$(BIN)/pytest -m compose -rs tests/deploy/compose $(ARGS)

lint: install ## Check style, types, imports, the wire contract and generated files
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	$(BIN)/python scripts/generate_stubs.py --check
	$(BIN)/python scripts/settings_reference.py --check
	$(BIN)/python scripts/combinations_reference.py --check

format: install ## Format the Python code
	$(BIN)/ruff format .

stubs: install ## Regenerate the protobuf stubs, docs/settings.md and docs/combinations.md
	$(BIN)/python scripts/generate_stubs.py
	$(BIN)/python scripts/settings_reference.py
	$(BIN)/python scripts/combinations_reference.py

bench: install .venv-flower/installed .venv-pfl/installed ## Benchmark cellfed against Flower and pfl-research; ARGS go to bench/speed.py
	$(BIN)/python bench/speed.py $(ARGS)

bench-masking: install .venv-flower/installed ## Benchmark secure aggregation against Flower's
	$(BIN)/python bench/masking.py

define create_environment
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info < (3, 15) or sys.exit("the pinned libraries need Python 3.11 to 3.14; name one with PYTHON=")'
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(if $(TORCH_INDEX_URL),$(@D)/bin/pip install --no-deps --index-url '$(TORCH_INDEX_URL)' -c constraints.txt torch)
endef

.venv/installed: pyproject.toml constraints.txt
	$(create_environment)
	$(BIN)/pip install -c constraints.txt -e '.[dev]'
	@touch $@

# Flower and pfl-research pin dependencies below the versions that cellfed requires, so each has a separate environment
# without cellfed.
.venv-%/installed: bench/peers/%.txt constraints.txt
	$(create_environment)
	grep -E '^(torch|numpy|psutil)==' constraints.txt > $(@D)/requirements.txt
	$(@D)/bin/pip install -r $< -r $(@D)/requirements.txt
	@touch $@
