# docs/contributing.md describes the targets and variables.

SELECT ?= all
ARGS ?=
FORMATS ?= deb rpm tar
CLANG ?= clang
LLVM_STRIP ?= llvm-strip
# Links are followed, since a version manager keeps its own where the service cannot read them.
PYTHON ?= $(shell $$(command -v python3.15 || echo python3) -c \
	'import os, sys; print(os.path.realpath(sys.executable))' 2>/dev/null || echo python3)

BIN := .venv/bin
PACKAGING := build/packages
OBJECT_DIR := skel/bpfskel/objects
HEADERS := $(wildcard bpf_src/*.h)
OBJECTS := $(patsubst bpf_src/%.c,$(OBJECT_DIR)/%.o,$(wildcard bpf_src/*.bpf.c))
TEST_HEADERS := $(wildcard tests/programs/*.h)
TEST_BPF := $(wildcard tests/programs/*.bpf.c)
TEST_NATIVE := $(filter-out $(TEST_BPF),$(wildcard tests/programs/*.c))
PROGRAMS := $(TEST_BPF:tests/%.c=build/%.o) $(TEST_NATIVE:tests/%.c=build/%)

# The instruction set is named because clang's default varies by release. Debian keeps
# <asm/types.h> in a directory that clang does not search for the BPF target.
BPF_CFLAGS := -target bpfel -mcpu=v3 -O2 -g -Wall -fdebug-compilation-dir=. -Ibpf_src \
	-idirafter /usr/include/$(shell uname -m)-linux-gnu

# Root gets the user's download cache and mirror, and keeps its own caches out of the checkout.
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo env PYTHONDONTWRITEBYTECODE=1 \
	PYTEST_ADDOPTS=-pno:cacheprovider HYPOTHESIS_STORAGE_DIRECTORY=/root/.cache/hypothesis \
	XDG_CACHE_HOME="$${XDG_CACHE_HOME:-$$HOME/.cache}" DEBIAN_MIRROR="$$DEBIAN_MIRROR")

.PHONY: objects programs run demo test soak lint format bench dist clean
.PHONY: packages test-unit test-kernels test-packages test-kubernetes
.PHONY: install uninstall setup setup-dev setup-test setup-kernels compiler python
.DELETE_ON_ERROR:

objects: $(OBJECTS)

programs: $(PROGRAMS)

run: setup
	$(AS_ROOT) $(BIN)/bpfstat serve -b '$(SELECT)' $(ARGS)

demo: setup
	$(AS_ROOT) $(BIN)/bpfstat demo --serve $(ARGS)

test-unit: setup-dev
	$(BIN)/pytest tests/unit $(ARGS)

test: setup-test
	@$(MAKE) --no-print-directory lint
	$(AS_ROOT) $(BIN)/pytest -m 'not (slow or further_guest)' $(ARGS)

test-kernels: setup-kernels
	$(AS_ROOT) $(BIN)/pytest -m 'slow or further_guest' $(ARGS)

test-packages: setup-test
	@PYTHON=$(PYTHON) scripts/system-packages roots
	@$(MAKE) --no-print-directory packages
	$(AS_ROOT) $(BIN)/pytest tests/packages $(ARGS)

test-kubernetes: setup-test
	@PYTHON=$(PYTHON) scripts/system-packages kubernetes
	$(AS_ROOT) $(BIN)/pytest tests/kubernetes $(ARGS)

# The file tells the tests, in guests too, to run many more iterations.
soak: setup-kernels
	touch build/soak; trap 'rm build/soak' EXIT INT TERM; \
		$(AS_ROOT) $(BIN)/pytest tests/guest/test_faults.py tests/host/test_churn.py \
		tests/host/test_socket.py tests/guest/test_clients.py $(ARGS)

bench: setup-kernels
	$(AS_ROOT) $(BIN)/python -m tests.bench $(ARGS)

lint: setup-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

format: setup-dev
	$(BIN)/python scripts/metric_reference.py
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

dist: setup-dev
	$(BIN)/python -m build

packages: python
	@PYTHON=$(PYTHON) scripts/system-packages package $(FORMATS)
	@$(MAKE) -s $(PACKAGING)/runtime
	@$(PACKAGING)/tools/bin/python -B packaging/packages.py $(PACKAGING) $(FORMATS)

$(PACKAGING)/runtime: $(addprefix packaging/,pins.toml runtime.py conda.py compiled.py licenses.py) \
		$(PACKAGING)/has-tools
	$(PACKAGING)/tools/bin/python -B packaging/runtime.py $(PACKAGING)

$(PACKAGING)/has-tools: packaging/requirements.txt | python
	$(PYTHON) -m venv $(PACKAGING)/tools
	$(PACKAGING)/tools/bin/pip install -q -r $<
	touch $@

# PREFIX, DESTDIR, SYSCONFDIR and SELECT reach the script through the environment. SELECT's default
# does not, so the service probes nothing unless SELECT is set.
install: python
	@PYTHON=$(PYTHON) scripts/system-packages run
	@$(PYTHON) -B packaging/from_source.py

uninstall:
	@$(PYTHON) packaging/install.py uninstall

clean:
	rm -rf build dist $(OBJECT_DIR)/*.bpf.o

# The system packages come first, with `make -j` too; hence the second make.
setup: python
	@PYTHON=$(PYTHON) scripts/system-packages run
	@$(MAKE) -s objects .venv/has-runtime

setup-dev: python
	@PYTHON=$(PYTHON) scripts/system-packages run
	@$(MAKE) -s objects .venv/has-dev

setup-test: python
	@PYTHON=$(PYTHON) scripts/system-packages test
	@$(MAKE) -s objects programs .venv/has-dev
	$(BIN)/python -m tests.harness.prepare 6.12

setup-kernels: setup-test
	$(BIN)/python -m tests.harness.prepare

python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null || { \
		echo "Building bpfstat needs Python 3.15 or later, and $(PYTHON) is older or" \
			"missing. Install it, or name it with PYTHON=...; docs/install.md says how." >&2; \
		exit 1; }

$(BIN)/pip: | python
	$(PYTHON) -m venv .venv

.venv/has-runtime: pyproject.toml | $(BIN)/pip objects
	@echo "Installing bpfstat and its Python dependencies into .venv"
	$(BIN)/pip install -q -e .
	touch $@

.venv/has-dev: pyproject.toml | $(BIN)/pip objects
	@echo "Installing bpfstat and its development tools into .venv"
	$(BIN)/pip install -q -e '.[dev]'
	touch $@ .venv/has-runtime

compiler:
	@for tool in $(CLANG) $(LLVM_STRIP); do command -v $$tool >/dev/null || { \
		echo "Cannot compile the BPF objects: $$tool is not installed. Install clang 14 or" \
			"later, llvm and libbpf's headers (Debian: apt install clang llvm libbpf-dev)." >&2; \
		exit 1; }; done

# Stripping drops DWARF and keeps BTF.
define compile-bpf
@mkdir -p $(@D)
$(CLANG) $(BPF_CFLAGS) -c $< -o $@
$(LLVM_STRIP) -g $@
endef

$(OBJECT_DIR)/%.bpf.o: bpf_src/%.bpf.c $(HEADERS) Makefile | compiler
	$(compile-bpf)

build/programs/%.bpf.o: tests/programs/%.bpf.c $(HEADERS) $(TEST_HEADERS) Makefile | compiler
	$(compile-bpf)

build/programs/%: tests/programs/%.c $(TEST_HEADERS) Makefile
	@mkdir -p $(@D)
	$(CC) -O2 -g -Wall -pthread $< -o $@
