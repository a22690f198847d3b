PYTHON ?= python3
BIN := .venv/bin
TWINDIFF := $(BIN)/twindiff
SAMPLES := data/samples
# CI gives CONSTRAINTS=constraints.txt. Without it, pip takes the newest versions that fit.
INSTALL := $(BIN)/pip install --quiet $(if $(CONSTRAINTS),--constraint $(CONSTRAINTS))
PYTEST := $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test coverage lint fuzz test-integration bench bad-days constraints browsers clean

demo: .venv/base  ## Six nights of the sample fleet, its page and its summary
	@rm -rf build/demo && mkdir -p build/demo
	@for night in $(SAMPLES)/nights/*.jsonl; do \
		case $$night in *-0[1-5].jsonl) targets=earlier-targets;; *) targets=targets;; esac; \
		$(TWINDIFF) run --target $(SAMPLES)/$$targets.jsonl --target-at /target \
			--observed $$night --observed-at /observed --label site=/site --label model=/model \
			--rules $(SAMPLES)/rules.yaml --out build/demo/report \
			--run-date $$(basename $$night .jsonl) \
			2> build/demo/run.log || { cat build/demo/run.log; exit 1; }; \
	done
	@cat build/demo/run.log
	$(TWINDIFF) html build/demo/report --out build/demo/drift.html
	$(TWINDIFF) summary build/demo/report

test: .venv/dev
	$(PYTEST)

coverage: .venv/dev
	$(PYTEST) --cov --cov-report term:skip-covered --cov-report html:build/coverage

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

fuzz: .venv/dev  ## The property tests on fresh examples, for many minutes
	$(BIN)/pytest -q tests/engine/test_properties.py tests/targets/test_properties.py \
		tests/advise/test_accept.py --hypothesis-profile long

test-integration: .venv/dev .venv/integration .venv-airflow/ready build/seaweedfs/bin/weed \
		build/anvil/anvil build/geckodriver/bin/geckodriver browsers
	$(BIN)/pytest -q tests/integration

bench: .venv/bench  ## All benchmarks, or some: make bench ONLY="speed options"
	$(BIN)/python -m tests.bench $(ONLY)

bad-days: .venv/bench
	$(BIN)/python -m tests.bench.bad_days $(ONLY)

constraints:  ## Pins the newest versions that fit pyproject.toml
	$(PYTHON) -m venv --clear build/constraints
	build/constraints/bin/pip install --quiet --editable ".[dev,bench,integration]"
	echo "# The versions that CI installs. To renew them: make constraints" > constraints.txt
	build/constraints/bin/pip freeze --exclude-editable >> constraints.txt

clean:
	rm -rf .venv .venv-airflow build

.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	$(BIN)/python -m compileall -q pipeline
	@touch $@

.venv/dev .venv/bench .venv/integration: .venv/base
	$(INSTALL) --editable ".[$(@F)]"
	@touch $@

.venv-airflow/ready:
	$(PYTHON) -m venv .venv-airflow
	.venv-airflow/bin/pip install --quiet "apache-airflow>=3.3,<4"
	@touch $@

build/seaweedfs/bin/weed:
	micromamba create --quiet --yes --prefix $(CURDIR)/build/seaweedfs --channel conda-forge seaweedfs

build/anvil/anvil:  ## A local Ethereum chain, from Foundry's own package
	npm install --prefix build/anvil --silent --no-save --ignore-scripts @foundry-rs/anvil@1.7.1
	cp build/anvil/node_modules/@foundry-rs/anvil-*/bin/anvil $@
	chmod +x $@

build/geckodriver/bin/geckodriver:
	micromamba create --quiet --yes --prefix $(CURDIR)/build/geckodriver --channel conda-forge geckodriver

browsers:
	@{ command -v chromium && command -v firefox-esr; } > /dev/null || \
		{ apt-get update -qq && apt-get install -qq --yes chromium firefox-esr; }
