PYTHON ?= python3
BIN := .venv/bin
OLDER := .venv/older
# One OpenMP thread for each of the two workers, so that they do not compete for cores. Huge pages
# save torch many page faults.
PYTEST = OMP_NUM_THREADS=1 THP_MEM_ALLOC_ENABLE=1 $(1)/pytest --numprocesses 2 --dist loadfile

.PHONY: install demo test test-slow test-older lint evidence generate

install: .venv/.installed

# torch goes first because DeepSpeed's build looks for it. ESPnet is only read, never imported.
# The trackers are kept apart, since older Trainers report to every one that they find.
# pip would compile on one core. torch ships a file in a newer syntax, which need not compile.
.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile torch==2.13.0
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target .venv/sources espnet==202511
	$(BIN)/pip install --quiet --no-compile --no-warn-conflicts --upgrade --target .venv/trackers \
		wandb==0.32.0 mlflow-skinny==3.19.0 sqlalchemy alembic
	$(BIN)/python -m compileall -qq -j 0 zdoctor .venv/lib || true
	touch $@

$(OLDER)/.installed: .venv/.installed tests/older-stack.txt scripts/install_older_stack.sh
	scripts/install_older_stack.sh .venv $(OLDER)
	touch $@

demo: install
	@printf '\n== A broken setup: zdoctor must find errors (exit 1)\n'
	$(BIN)/zdoctor check examples/broken; test $$? -eq 1
	@printf '\n== The same setup, fixed\n'
	$(BIN)/zdoctor check examples/fixed
	@printf '\n== A job that forgets its optimizer on a resume: the rehearsal must fail (exit 1)\n'
	$(BIN)/zdoctor rehearse examples/rehearse/job.sbatch; test $$? -eq 1
	@printf '\n== An 8B fine-tune that is too big for its GPUs, and what would fit (exit 1)\n'
	$(BIN)/zdoctor estimate examples/estimate; test $$? -eq 1
	@printf '\n== Real sharded runs on this machine\n'
	$(BIN)/zdoctor probe

test: install
	$(call PYTEST,$(BIN)) -m 'not slow'

test-slow: install
	$(call PYTEST,$(BIN)) -m slow

test-older: $(OLDER)/.installed
	$(call PYTEST,$(OLDER)/bin) --older-stack

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

evidence: $(OLDER)/.installed
	$(BIN)/pytest tests/rules/test_*evidence.py tests/rules/test_*_replay.py
	$(OLDER)/bin/pytest --older-stack tests/rules/test_*evidence.py

generate: install
	$(BIN)/python scripts/dump_facts.py
	$(BIN)/python scripts/dump_architectures.py
	$(BIN)/python scripts/dump_decoders.py
	$(BIN)/python scripts/write_rule_reference.py
	$(BIN)/python scripts/write_setup_reference.py
	$(BIN)/python scripts/write_compatibility.py
	$(BIN)/python scripts/write_config_schema.py
