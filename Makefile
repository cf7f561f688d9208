PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt

.PHONY: demo test test-ecosystem test-gpu lint soak bench check-release

demo: .venv/.core
	$(BIN)/python examples/demo.py

test: lint .servers
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# Some environments only: make test-ecosystem ARGS="lowest newest"
test-ecosystem: .venv/.dev .servers
	PYTHON=$(PYTHON) bash tests/install_servers.sh ecosystem
	$(BIN)/python -m tests.ecosystem $(ARGS)

test-gpu: .venv/.dev
	$(BIN)/python -m tests.gpu $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: .venv/.dev .servers
	$(BIN)/python -m tests.soak --steps 5000 --kills 1000 --node-kills 300

check-release: .venv/.dev
	PYTHON=$(PYTHON) bash tests/check_release.sh

# Some sections only: make bench ARGS="disk stall"
bench: .venv/.bench .servers
	$(BIN)/python -m benchmarks $(ARGS)

.PHONY: .servers
.servers:
	PYTHON=$(PYTHON) bash tests/install_servers.sh

.venv/.core: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.dev: .venv/.core requirements-dev.txt
	$(INSTALL) --editable ".[all,lightning,transformers]" --requirement requirements-dev.txt
	touch $@

.venv/.bench: .venv/.dev
	$(INSTALL) matplotlib s3torchconnector torch_checkpointing
	touch $@
