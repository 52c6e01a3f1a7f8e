# Each target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
# UV may name uv's command, which installs faster than pip. TORCH may pin torch and torchvision.
INSTALL = $(if $(UV),$(UV) pip install -q --python $(BIN)/python,$(BIN)/python -m pip install) $(TORCH)

NATIVE := $(wildcard tests/simcuda/native/*.cpp tests/simcuda/native/*.h)
GPU_CHECKS := $(addprefix gpu-check-,fixes watch flows benchmarks step)

.PHONY: demo lab models test test-cpu test-gpu lint format benchmarks tutorials old-stack wheel
.PHONY: gpu-check $(GPU_CHECKS) has-cuda

demo: .venv/base
	$(BIN)/nbgpu demo

lab: .venv/lab
	$(BIN)/jupyter lab notebooks $(if $(filter 0,$(shell id -u)),--allow-root)

test: test-cpu $(if $(ARGS),,test-gpu)

# Two processes share the cores, so torch's and NumPy's idle threads must not spin.
PYTEST := NBGPU_OFFLINE=1 OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1 \
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

test-cpu: .venv/dev
	$(PYTEST) --ignore tests/gpu $(ARGS)

# In processes of their own, since the simulated cards must be there before torch is imported.
test-gpu: .venv/dev
	$(PYTEST) -p tests.simcuda.plugin $(or $(ARGS),tests/gpu)

# The pretrained model that a test and a benchmark train.
models: .venv/dev
	$(BIN)/hf download -q distilbert/distilbert-base-uncased \
		config.json model.safetensors tokenizer.json tokenizer_config.json

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/dev
	$(BIN)/ruff check --fix
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE)

old-stack:
	.ci/old-stack

tutorials: .venv/dev
	$(BIN)/python notebooks/refresh.py $(ARGS)

wheel: | $(BIN)/python
	$(BIN)/python -m pip wheel --no-deps --wheel-dir dist .

benchmarks: .venv/benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

# Installs nothing, so it works without a network: it needs torch, NumPy, pytest and the like.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
GPU_PYTEST = NBGPU_OFFLINE=1 $(GPU_PYTHON) -m pytest
GPU_WATCH := $(addprefix tests/gpu/test_,watch.py verdicts.py simulated_card.py)
GPU_FLOWS := $(addprefix tests/gpu/test_,flows.py main_job.py)

gpu-check: $(GPU_CHECKS)

gpu-check-fixes: has-cuda
	$(GPU_PYTEST) tests/gpu $(addprefix --ignore ,$(GPU_WATCH) $(GPU_FLOWS))

gpu-check-watch: has-cuda
	$(GPU_PYTEST) $(GPU_WATCH)

gpu-check-flows: has-cuda
	$(GPU_PYTEST) $(GPU_FLOWS)

gpu-check-benchmarks: has-cuda
	NBGPU_OFFLINE=1 $(GPU_PYTHON) -m benchmarks gpu augmentation

gpu-check-step: has-cuda
	NBGPU_OFFLINE=1 $(GPU_PYTHON) -m benchmarks gpu_step

has-cuda:
	$(GPU_PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'No CUDA device.')"

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	touch $@

.venv/lab .venv/dev .venv/benchmarks: .venv/%: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[$*]"
	touch $@
