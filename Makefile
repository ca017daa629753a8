PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
INSTALLED := .venv/installed
KERNEL_SOURCES := $(shell find services/worker/kernels -type f)

.PHONY: install run test pytest test-slow lint cross-check sanitize gpu-wheels gpu-check

install: $(INSTALLED)

# The kernels compile while the dependencies are unpacked, which takes only one core.
$(INSTALLED): pyproject.toml constraints.txt $(KERNEL_SOURCES)
	$(PYTHON) -m venv .venv
	$(BIN)/python deploy/dependencies.py --extra dev > .venv/requirements.txt
	$(PIP_INSTALL) --no-deps --editable . & build=$$!; \
	    $(PIP_INSTALL) --requirement .venv/requirements.txt; status=$$?; wait $$build && exit $$status
	$(BIN)/python -m compileall -q cli client common services # as pip does, unless the install is editable
	touch $@

run: install
	@exec $(BIN)/tokenbus serve $(MODEL) $(FLAGS)

test: lint pytest

pytest: install
	$(BIN)/pytest -q --numprocesses 3 --dist loadfile -m 'not slow'

test-slow: install
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The NEON kernels under qemu-user. See CONTRIBUTING.md.
cross-check: install
	$(BIN)/pytest -q tests/worker/kernels/cross_check.py

# The CPU kernels' tests under AddressSanitizer and UBSan, with GCC on Linux. Python itself is not instrumented, so the
# runtime is preloaded, and leaks are not reported. pytest's usual capture would lose the report of a fatal error.
sanitize: install build/sanitize
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	    ASAN_OPTIONS=detect_leaks=0 UBSAN_OPTIONS=print_stacktrace=1 \
	    $(BIN)/python -m pytest -q --capture=sys -m 'not gpu' -p tests.worker.kernels.sanitize \
	    --sanitized-build build/sanitize tests/worker/backends/ops tests/worker/backends/cpu

build/sanitize: $(KERNEL_SOURCES) | $(INSTALLED)
	rm -rf $@
	$(BIN)/python -m pip install --quiet --no-deps --target $@ --config-settings cmake.define.TOKENBUS_SANITIZE=ON \
	    --config-settings cmake.build-type=RelWithDebInfo --config-settings install.strip=false .

# All that `gpu-check` needs but torch and Triton, for a machine with Python 3.12 and no network.
gpu-wheels: install
	rm -rf wheels
	$(BIN)/python deploy/dependencies.py --without torch > .venv/gpu-requirements.txt
	$(BIN)/pip download --quiet --dest wheels --only-binary :all: --python-version 3.12 \
	    $(foreach tag,_2_34 _2_31 _2_28 _2_27 _2_17 2014,--platform manylinux$(tag)_x86_64) --constraint constraints.txt \
	    --requirement .venv/gpu-requirements.txt pytest scikit-build-core

# Runs on the machine's own Python, torch and Triton. The CPU kernels are left out.
gpu-check: export PYTHONPATH := $(CURDIR)/build/gpu
gpu-check: build/gpu
	$(PYTHON) -c 'import torch, sys; torch.cuda.is_available() or sys.exit("torch finds no GPU")'
	$(PYTHON) -m pytest -q -m gpu tests/worker/backends/ops tests/system/test_triton_backend.py
	$(PYTHON) -m benchmarks.gpu

build/gpu: $(wildcard wheels/*.whl) $(shell find cli client common services -name '*.py')
	rm -rf $@
	$(PYTHON) -m pip install --quiet --no-index --no-deps --target $@ wheels/*.whl
	$(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --config-settings wheel.cmake=false \
	    --upgrade --target $@ .
