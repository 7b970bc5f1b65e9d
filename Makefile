PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OUT ?= runs/demo-$(shell date +%Y%m%d-%H%M%S)
SOURCES := $(shell find plugin callbacks models configs -type f -not -path '*/__pycache__/*')
# Strict editable mode links each file of the package, so a file that a wheel would lack is missing here too.
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt --config-settings editable_mode=strict --editable

.PHONY: demo quick test test-all gpu lint reference FORCE

demo: $(VENV)/installed
	$(BIN)/lightning-wgt compare --config demo --out $(OUT)

quick: $(VENV)/installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadgroup -m 'not slow and not exhaustive'

test: $(VENV)/installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadgroup --durations 15 -m 'not exhaustive'

test-all: $(VENV)/installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadgroup

gpu: $(VENV)/installed-dev
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit(f"make gpu needs an NVIDIA GPU, and \
	torch {torch.__version__} finds none. Check nvidia-smi, and that this torch is built for CUDA.")'
	$(BIN)/python -m pytest -rs -k cuda tests/test_cuda.py tests/devices
	$(BIN)/python benchmarks/wgt_speed.py gpu
	$(BIN)/python benchmarks/dpsgd_speed.py --device cuda --opacus ghost
	$(BIN)/python benchmarks/pe_pretrained.py embedded:digits --epsilon 8 --device cuda

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: $(VENV)/installed
	$(BIN)/python docs/make_reference.py

$(VENV)/installed: pyproject.toml constraints.txt $(VENV)/sources
	$(INSTALL) .
	touch $@

$(VENV)/installed-dev: pyproject.toml constraints.txt $(VENV)/sources
	$(INSTALL) '.[dev]'
	touch $@ $(VENV)/installed

# Changes only when a source file comes or goes, which is when the links must be made anew.
$(VENV)/sources: FORCE | $(BIN)/python
	@echo '$(sort $(SOURCES))' | cmp -s - $@ || echo '$(sort $(SOURCES))' > $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --upgrade pip
