# Every target sets up its own environment in .venv, and needs only Python 3.14+ and a C compiler.
PYTHON := $(shell command -v python$$(cat .python-version) || command -v python3)
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
export ORT_DISABLE_TELEMETRY ?= 1
export PIP_DISABLE_PIP_VERSION_CHECK := 1
export PYTEST_DISABLE_PLUGIN_AUTOLOAD := 1
KERNELS := setup.py minidl/kernels/runtime.pxd $(shell find pyx -type f)
# At -O1, GCC needs the last flag to fuse multiply-adds, as a normal build and the AVX2 microkernel do.
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=undefined -fexpensive-optimizations
PARALLEL := -q -p xdist.plugin -n auto --dist worksteal
INSTALL := $(BIN)/uv pip install -q --python
OPEN_MPI := build/openmpi
# Without kernels, which `build` compiles, and only those that changed.
# uv is quicker, but only pip knows of a mirror or a certificate that pip.conf names.
install-editable = export MINIDL_VARIANTS=none; $(INSTALL) .venv -e $(1) || $(BIN)/pip install -q -e $(1)

.PHONY: demo test build lint parity openmpi sanitize clang arm wine dist clean

demo: .venv/built-fastest
	$(BIN)/minidl train configs/digits.yaml

test: build .venv/with-test
	$(BIN)/python -m pytest $(PARALLEL)

build: .venv/built

lint: .venv/with-test .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint $$(find pyx minidl examples -name '*.pyx' -o -name '*.pxd' -o -name '*.pxi')
	$(BIN)/mypy
	$(BIN)/lint-imports

# The tests that need PyTorch, ONNX Runtime, TensorBoard or MPI.
parity: build .venv/with-test .venv/with-parity
	$(BIN)/python -m pytest $(PARALLEL) tests/parity

# Open MPI in place of MPICH. The two cannot share an environment.
openmpi: build $(OPEN_MPI)/installed
	PYTHONPATH=$(CURDIR) $(OPEN_MPI)/bin/python -m pytest $(PARALLEL) tests/parity/test_mpi.py

# Random shapes through every kernel, under AddressSanitizer and UBSan. It needs GCC.
sanitize: .venv/with-test
	CFLAGS="$(SANITIZERS)" MINIDL_OPTIMIZE=-O1 $(BIN)/python setup.py -q build --build-base build/sanitize --build-lib build/sanitize/lib
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
		$(BIN)/pytest $(PARALLEL) --capture=sys -o pythonpath="tests build/sanitize/lib" -m kernels

# Other compilers and systems, which docs/platforms.md describes. TESTS replaces pytest's arguments.
clang: TESTS := $(PARALLEL)
arm: TESTS := $(PARALLEL) -m kernels
wine: TESTS := -q tests/kernels tests/ops tests/utils tests/compat/test_format2.py tests/integration/test_workflows.py
clang arm wine: .venv/with-test
	.ci/platform $@ $(TESTS)

# An sdist, and a wheel built from it, with every variant.
dist: .venv/installed
	MINIDL_VARIANTS=all $(BIN)/uv build -q --python $(BIN)/python --out-dir $(or $(OUT),dist)

clean:
	rm -rf .venv build dist *.egg-info minidl/kernels/*.so $(addprefix minidl/kernels/,baseline avx2 avx512 float64)

.venv/installed: pyproject.toml .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install -q uv
	$(call install-editable,. Cython setuptools)
	touch $@

.venv/with-test: .venv/installed
	$(call install-editable,".[test]")
	touch $@

.venv/built-fastest: export MINIDL_VARIANTS := fastest
.venv/built .venv/built-fastest: $(KERNELS) .venv/installed
	@echo "Compiling the kernels; the first time takes a minute or two."
	$(BIN)/python setup.py -q build_ext --inplace
	touch $@

.venv/with-parity: EXTRAS := onnx mpi tensorboard
.venv/with-lint .venv/with-parity: .venv/with-%: .venv/installed
	$(INSTALL) .venv -r pyproject.toml $(addprefix --extra=,$* $(EXTRAS))
	touch $@

$(OPEN_MPI)/installed: .venv/installed
	$(BIN)/uv venv -q --clear --python $(BIN)/python $(OPEN_MPI)
	$(INSTALL) $(OPEN_MPI) -r pyproject.toml --extra=mpi hypothesis pytest-xdist openmpi
	touch $@
