# Each target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
# UV may name uv's command, which installs faster than pip. TORCH may pin torch and torchvision.
INSTALL = $(if $(UV),$(UV) pip install -q --python $(BIN)/python,$(BIN)/python -m pip install) $(TORCH)

.PHONY: demo lab test lint format benchmarks gpu-check tutorials old-stack wheel

demo: .venv/base
	$(BIN)/nbgpu demo

lab: .venv/lab
	$(BIN)/jupyter lab notebooks $(if $(filter 0,$(shell id -u)),--allow-root)

# Two processes share the cores, so torch's and NumPy's idle threads must not spin.
test: export OMP_WAIT_POLICY = PASSIVE
test: export OPENBLAS_NUM_THREADS = 1
test: .venv/dev
	NBGPU_OFFLINE=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

old-stack:
	.ci/old-stack

tutorials: .venv/dev
	$(BIN)/python notebooks/refresh.py $(ARGS)

wheel: | $(BIN)/python
	$(BIN)/python -m pip wheel --no-deps --wheel-dir dist .

benchmarks: .venv/dev
	$(BIN)/python -m benchmarks $(ARGS)

# Installs nothing, so it works without a network: it needs torch, NumPy, pytest and the like.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
gpu-check:
	$(GPU_PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'No CUDA device.')"
	NBGPU_OFFLINE=1 $(GPU_PYTHON) -m pytest tests/gpu -m gpu
	NBGPU_OFFLINE=1 $(GPU_PYTHON) -m benchmarks gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	touch $@

.venv/lab .venv/dev: .venv/%: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[$*]"
	touch $@
