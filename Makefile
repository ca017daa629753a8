PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
INSTALLED := .venv/installed
KERNEL_SOURCES := $(shell find services/worker/kernels -type f)
DEPLOY_TOOLS ?= $(HOME)/.cache/tokenbus-deploy-tools
MAX_CARRIED_MIB := 55
STARTED := $(shell date +%s)
OFFLINE_INSTALL := timeout 120 $(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --target build/gpu

.PHONY: gpu-compile-check install run test pytest test-slow lint deploy-check cross-check sanitize gpu-wheels gpu-check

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
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile -m 'slow and not gpu'
	$(BIN)/python -m benchmarks.gpu --rehearse triton --seconds 14400 # every test marked `gpu` is in it

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The Helm chart on a real API server and as processes, and the alert rules and the dashboard under promtool.
deploy-check: install $(DEPLOY_TOOLS)/bin/promtool
	PATH="$(DEPLOY_TOOLS)/bin:$$PATH" $(BIN)/pytest -q tests/deploy/*_check.py tests/deploy/test_*.py

# conda-forge's prometheus lacks promtool. Debian has it in a package of that name, or up to version 12 in prometheus.
$(DEPLOY_TOOLS)/bin/promtool:
	micromamba create --yes --quiet --prefix $(DEPLOY_TOOLS) --override-channels --channel conda-forge \
	    kubernetes-helm kubernetes-server etcd
	cd $(DEPLOY_TOOLS) && { apt-get download promtool || apt-get download prometheus; } \
	    && dpkg-deb --extract prom*.deb debian && mv debian/usr/bin/promtool bin && rm -r debian prom*.deb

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

# The whole worker on a stand-in GPU, and every kernel that it launches compiled for four cards. See CONTRIBUTING.md.
gpu-compile-check: install
	env -u TRITON_INTERPRET $(BIN)/python -m tests.gpu.compile_check $(FLAGS)

# All that `gpu-check` needs but torch, Triton, numpy and Pillow, for a machine with Python 3.12 and no network. hf-xet
# only downloads models. The commit goes along, since a copy of the tree may have no .git.
gpu-wheels: install
	rm -rf wheels
	$(BIN)/python deploy/dependencies.py --without torch > .venv/gpu-requirements.txt
	$(BIN)/pip download --quiet --dest wheels --only-binary :all: --python-version 3.12 \
	    $(foreach tag,_2_34 _2_31 _2_28 _2_27 _2_17 2014,--platform manylinux$(tag)_x86_64) --constraint constraints.txt \
	    --requirement .venv/gpu-requirements.txt pytest pytest-xdist scikit-build-core
	rm wheels/numpy-* wheels/pillow-* wheels/hf_xet-*
	git describe --always --dirty --abbrev=40 --exclude='*' > wheels/commit
	@bytes=$$({ git ls-files -z --cached --others --exclude-standard; find wheels -type f -print0; } \
	    | xargs -0 cat | wc -c); \
	    echo "The tree and wheels/ take $$((bytes / 1024)) KiB, of at most $$(($(MAX_CARRIED_MIB) * 1024))."; \
	    test $$bytes -lt $$(($(MAX_CARRIED_MIB) * 1024 * 1024))

# Runs on the machine's own Python, torch and Triton. The CPU kernels are left out. docs/gpu.md has the variables.
gpu-check build/gpu: export PYTHONPATH := $(CURDIR)/build/gpu
gpu-check: export PYTHONDONTWRITEBYTECODE :=
gpu-check: build/gpu
	exec $(PYTHON) -m benchmarks.gpu --started $(STARTED) $(if $(REPORT),--report '$(REPORT)') \
	    $(if $(PARTS),--parts $(PARTS)) $(if $(MATCH),--match '$(value MATCH)') \
	    $(if $(REHEARSE),--rehearse $(REHEARSE)) $(if $(TIME_LIMIT),--seconds $(TIME_LIMIT)) $(if $(JOBS),--jobs $(JOBS))

build/gpu: $(wildcard wheels/*.whl) $(shell find cli client common services -name '*.py')
	rm -rf $@
	$(OFFLINE_INSTALL) wheels/*.whl || { rm -rf $@; false; }
	$(OFFLINE_INSTALL) --no-build-isolation --config-settings wheel.cmake=false --upgrade . || { rm -rf $@; false; }
