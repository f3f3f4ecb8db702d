PYTHON ?= python3
TORCH = 2.13.0
BIN = .venv/bin
PIP = -m pip install --quiet --constraint constraints.txt
NOT_LINUX = --exclude sandbox/linux
DEVICE = cuda
JOBS = 8

.PHONY: demo test lint docs test-gpu test-hook test-oldest test-versions environments picture

# The example fails on purpose, with status 1.
demo: .venv/.base
	$(BIN)/gradsan run examples/forecast.py; test $$? = 1

# Where Python may not write bytecode, each process of the tests would compile gradsan again.
test: .venv/.dev
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n auto --dist worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin $(NOT_LINUX)
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 $(NOT_LINUX)
	$(BIN)/lint-imports

# torch 2.14.1 has the node creation hook, which stands in for anomaly mode if that stops working.
test-hook: .venv-hook/.ready
	.venv-hook/bin/pytest -n auto --dist worksteal tests/test_contract.py tests/test_recorder.py \
		tests/test_repeats.py tests/test_devices.py tests/test_second_backward.py tests/test_trace.py \
		tests/test_custom_backward.py tests/test_late_faults.py

# It installs nothing: $(PYTHON) needs torch, numpy, pytest, pytest-xdist and gradsan's dependencies.
test-gpu: export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu: export GRADSAN_TEST_DEVICE = $(DEVICE)
test-gpu:
	@$(PYTHON) -c 'import jinja2, libcst, numpy, psutil, rich, xdist'
	@$(PYTHON) -c 'import sys, torch; sys.exit(0 if "$(DEVICE)" == "cpu" or torch.cuda.is_available() \
		else f"make test-gpu needs a CUDA device, and torch {torch.__version__} finds none")'
	$(PYTHON) -m pytest -n $(JOBS) tests/test_cuda.py tests/test_on_device.py
	$(PYTHON) benchmarks/gpu.py --device $(DEVICE) --rounds 1

docs: .venv/.dev
	$(BIN)/mkdocs build

test-oldest:
	$(PYTHON) tools/test_versions.py oldest

test-versions:
	$(PYTHON) tools/test_versions.py

# What test-hook and test-oldest download, so that CI can fetch it beside the other tests.
environments: .venv-hook/.ready
	$(PYTHON) tools/test_versions.py --install-only oldest

picture: .venv/.dev
	$(BIN)/python tools/pictures.py

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) torch==$(TORCH) numpy -e .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/python $(PIP) -e '.[dev]'
	touch $@

# Only the part of torch that gets imported is compiled.
.venv-hook/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-hook
	.venv-hook/bin/python $(PIP) --no-compile torch==2.14.1 -e '.[test]'
	PYTHONDONTWRITEBYTECODE= .venv-hook/bin/python -c 'import hypothesis, libcst, pytest, torch._dynamo'
	touch $@
