PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
NEWEST := .venv/newest

# Modules are compiled on first import, since few of those installed are ever used. The result
# must be kept: many tests start a new interpreter.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-newest lint format docs wheel peers postgres

demo: $(READY)
	$(BIN)/safe-rl train --algo safeppo --env CartPole-v1 --seed 0 -f logs -P
	$(BIN)/safe-rl enjoy --algo safeppo --env CartPole-v1 -f logs --no-render

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadfile

# Files and records on the newest Python, with the newest libraries. No network is built, so the
# gigabytes of PyTorch are left out.
test-newest: $(NEWEST)/.ready
	$(NEWEST)/bin/python -m pytest -q -p no:cacheprovider tests/release/test_format_2.py \
		tests/release/test_format_1.py::test_a_deployment_with_a_running_trial \
		tests/release/test_format_1.py::test_a_record_of_the_commands \
		-k "not SafePPO and not run_folder and not to_sb3"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p safe_rl

format: $(READY)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: $(READY)
	$(BIN)/mkdocs build --strict

wheel: $(READY)
	rm -rf dist
	$(BIN)/python -m build

# The packages that the benchmark compares with or takes data from, kept apart from our own dependencies.
peers: $(READY)
	$(BIN)/pip install -q --upgrade --no-deps --target .venv/peers vw-estimators==0.2.2 \
		seldonian-engine==0.8.11 autograd graphviz scikit-learn narwhals icu-sepsis==2.0.1

# A PostgreSQL server for the tests and the benchmarks, unless the system has one.
postgres: $(READY)
	$(BIN)/python scripts/experiments/postgres.py \
		|| micromamba create -q -y -p "$(CURDIR)/.venv/postgres" -c conda-forge postgresql

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -c constraints.txt -e '.[dev]'
	touch $@

$(NEWEST)/.ready: pyproject.toml | $(READY)
	rm -rf $(NEWEST)
	micromamba create -q -y -p "$(CURDIR)/$(NEWEST)" -c conda-forge python=3.15 pip
	$(BIN)/python -c "import tomllib; \
		needed = tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies']; \
		print(*(x for x in needed if 'baselines' not in x), sep='\n')" > $(NEWEST)/needed.txt
	$(NEWEST)/bin/python -m pip install -q --no-compile -r $(NEWEST)/needed.txt pytest
	touch $@
