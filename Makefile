PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Tests spend their time on tracing and compiling. These make both a little cheaper.
MALLOC = glibc.malloc.tcache_count=4096:glibc.malloc.hugetlb=1:glibc.malloc.top_pad=67108864
FASTER = OPENBLAS_NUM_THREADS=1 JAX_TRACEBACK_IN_LOCATIONS_LIMIT=0 GLIBC_TUNABLES=$(MALLOC)
PYTEST = $(FASTER) $(BIN)/python -m pytest -q
COMPILER = $(VENV)-compile
COMPILE = $(FASTER) $(COMPILER)/bin/python -m pytest -q --confcutdir tests/compile
BUDGETS = tests/compile/test_budgets.py tests/compile/test_traffic.py
TUNIX = $(VENV)-tunix
ARM = $(VENV)-arm
PYTHON_312 ?= PYENV_VERSION=3.12 python3.12
TESTS ?= -n 2 --dist worksteal
INSTRUCTIONS ?= neon-dot
# What shows that the C++ kernels are right with one set of instructions.
KERNEL_TESTS ?= tests/kernels/test_native.py tests/kernels/test_attention.py tests/models/test_quantized.py \
  tests/loading/test_quantised_files.py tests/kernels/test_invariance.py \
  -k "(native and not loras) or kernels_products or overflow or cpu_kernels or ((form or totals) and auto)"

.PHONY: demo docs test test-full test-long test-compile test-device test-tunix test-avx2 test-arm lint

demo: $(VENV)/.installed
	$(BIN)/pdecode generate "Explain in a few sentences why the sea has tides." --max-new-tokens 128

docs: $(VENV)/.installed-dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

test: $(VENV)/.installed
	$(PYTEST) $(TESTS)

test-full: $(VENV)/.installed-dev
	$(PYTEST) $(TESTS) -m "full and not long"

test-long: $(VENV)/.installed-dev $(COMPILER)/.installed
	$(PYTEST) $(TESTS) --dist load -m long
	$(COMPILE) $(BUDGETS) -n 2 --dist loadgroup -m long

# Mosaic builds for one generation of cards in a process. Workers may share a folder of dumps, so they share a shape.
test-compile: $(COMPILER)/.installed
	$(COMPILE) tests/compile/test_kernels.py -k B200
	$(COMPILE) tests/compile/test_kernels.py -k "not B200"
	$(COMPILE) $(BUDGETS) -n 2 --dist loadgroup

# Tunix needs Python 3.12, and older versions of some packages.
test-tunix: $(TUNIX)/.installed
	$(FASTER) $(TUNIX)/bin/python -m pytest -q tests/tunix

test-avx2: $(VENV)/.installed
	PDECODE_CPU_KERNEL=avx2 $(PYTEST) $(KERNEL_TESTS)

# The NEON kernels, under emulation. It needs Debian's qemu-user and g++-aarch64-linux-gnu, and micromamba.
# It shares no compiled programs with the other tests.
test-arm: $(ARM)/.installed
	env -u JAX_COMPILATION_CACHE_DIR -u TEST_FOLDER \
	  QEMU_LD_PREFIX=/usr/aarch64-linux-gnu CXX=aarch64-linux-gnu-g++ PDECODE_CPU_KERNEL=$(INSTRUCTIONS) \
	  PYTHONPATH=$(ARM)/packages $(FASTER) qemu-aarch64 -cpu neoverse-n1 $(ARM)/bin/python3.11 -m pytest -q $(KERNEL_TESTS)

# A Python whose JAX sees an accelerator is used as it is, so that nothing is downloaded. Otherwise it is $(VENV)'s.
test-device:
	@python=$(PYTHON); \
	if ! $$python -c 'import jax; exit(jax.devices()[0].platform == "cpu")' 2>/dev/null; then \
	  $(MAKE) -s $(VENV)/.installed || exit; python=$(BIN)/python; \
	fi; \
	$$python -m pytest -q --confcutdir tests/on_device tests/on_device

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e ".[test]"
	touch $@

$(COMPILER)/.installed: pyproject.toml
	$(PYTHON_312) -m venv $(COMPILER)
	$(COMPILER)/bin/pip install -q -e . "jax[cuda13]==0.11.2" pytest pytest-xdist
	touch $@

$(TUNIX)/.installed: pyproject.toml
	$(PYTHON_312) -m venv $(TUNIX)
	$(TUNIX)/bin/pip install -q --no-compile -e ".[tunix]" pytest
	touch $@

$(ARM)/.installed: $(VENV)/.installed
	micromamba create -q -y -p $(abspath $(ARM)) --platform linux-aarch64 -c conda-forge python=3.11
	$(BIN)/pip install -q --target $(ARM)/packages --only-binary :all: --python-version 3.11 \
	  $(foreach glibc,_2_34 _2_31 _2_28 _2_27 _2_26 2014,--platform manylinux$(glibc)_aarch64) . pytest
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install -q -e ".[test,dev]" torch==2.13.0
	touch $@
