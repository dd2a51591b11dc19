PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint evidence generate

install: .venv/.installed

# torch goes first because DeepSpeed's build looks for it. ESPnet is only read, never imported.
.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps --upgrade --target .venv/sources espnet==202511
	$(BIN)/python -m compileall -q zdoctor
	touch $@

demo: install
	@printf '\n== A broken setup: zdoctor must find errors (exit 1)\n'
	$(BIN)/zdoctor check examples/broken; test $$? -eq 1
	@printf '\n== Its mended twin\n'
	$(BIN)/zdoctor check examples/mended
	@printf '\n== Real sharded runs on this machine\n'
	$(BIN)/zdoctor probe

# A second OpenMP thread would only spin on the core that the other worker needs.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

evidence: install
	$(BIN)/pytest tests/test_evidence.py

generate: install
	$(BIN)/python scripts/dump_facts.py
	$(BIN)/python scripts/write_rule_reference.py
	$(BIN)/python scripts/write_compatibility.py
	$(BIN)/python scripts/write_config_schema.py
