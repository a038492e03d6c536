# With PYTHON unset, a python3 that already has what a target needs runs it; otherwise .venv is made and filled.
# ARGS goes to the target's program, as in: make finetune ARGS="--compare --steps 50"

BASE := torch transformers accelerate
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

# $(call python,modules,extra) is a command that runs a Python which has the modules.
python = $(if $(PYTHON),$(PYTHON),sh scripts/python-with "$(1)" "$(2)")

.PHONY: finetune test test-all test-convergence checkstyle benchmark figures

finetune:
	$(call python,$(BASE),) examples/finetune.py $(ARGS)

PYTEST := $(call python,$(BASE) triton pytest xdist hypothesis peft matplotlib,test) -m pytest -n auto --dist worksteal -q
test:
	$(PYTEST) -m "not exhaustive" $(ARGS)

test-all:
	$(PYTEST) $(ARGS)

test-convergence:
	$(call python,$(BASE) triton peft matplotlib,test) -m convergence $(ARGS)
	$(call python,$(BASE) triton peft,test) -m convergence.fp8

STYLE := $(call python,$(BASE) ruff mypy importlinter,style)
checkstyle:
	$(STYLE) -m ruff check .
	$(STYLE) -m ruff format --check .
	$(STYLE) -m mypy
	$(STYLE) -c "from importlinter.cli import lint_imports; raise SystemExit(lint_imports())"

BENCHMARK := $(call python,$(BASE) liger_kernel adasplash entmax peft trl bitsandbytes,benchmark)
MODEL_BENCHMARKS := jobs first_loss training families largest options lengths longest long_step trainer generation first_call
benchmark:
	status=0; for part in $(foreach kind,$(MODEL_BENCHMARKS),"models $(kind)") kernels optimizer; do \
		$(BENCHMARK) -m benchmarks.$$part $(ARGS) || status=1; \
	done; exit $$status

# Redraws the charts and the docs' tables from benchmarks/results.
figures:
	$(call python,$(BASE) matplotlib,test) -m benchmarks.figures $(ARGS)
