VERSION := $(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-gpu gpu-packages lint install environment

demo: install
	$(BIN)/fedsemi run quickstart

test: install
	$(BIN)/pytest -n 2 --dist loadscope

test-slow: install
	$(BIN)/pytest -n 2 -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.fedsemi-installed

$(VENV)/.fedsemi-installed: pyproject.toml constraints.txt .python-version
	@$(MAKE) --no-print-directory environment
	@$(BIN)/python -c 'import pip' 2>/dev/null || $(BIN)/python -m ensurepip >/dev/null
	@echo "Installing into $(VENV). torch is large, so this takes a few minutes."
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	@touch $@

# An environment of another Python is remade only if make made it (.installed was its mark up to 0.2), or if it is empty.
environment:
	@fits() { "$$1" -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(VERSION)")' 2>/dev/null; }; \
	ours() { [ -e "$(VENV)/.made-by-fedsemi" ] || { [ -e "$(VENV)/.installed" ] && [ -e "$(BIN)/fedsemi" ]; }; }; \
	empty() { [ -e "$(VENV)/pyvenv.cfg" ] && \
	  ! ls "$(VENV)"/lib/*/site-packages | grep -qvE '^(pip|setuptools)(-|$$)|^(pkg_resources|_distutils_hack|distutils-precedence)' && \
	  ! ls "$(VENV)" | grep -qvxE 'bin|include|lib|lib64|pyvenv.cfg'; }; \
	fits "$(BIN)/python" && exit; \
	find_python() { \
	  for python in "$(PYTHON)" python$(VERSION) python3; do fits "$$python" && return; done; \
	  python="$$(pyenv prefix $(VERSION) 2>/dev/null)/bin/python$(VERSION)"; fits "$$python" && return; \
	  python="$$(uv python find --system $(VERSION) 2>/dev/null)"; fits "$$python"; }; \
	find_python || { \
	  echo "fedsemi needs Python $(VERSION), since Ray and dm-tree have no build for a later one, and found none."; \
	  echo "Get one with 'uv python install $(VERSION)', 'pyenv install $(VERSION)' or from python.org, and repeat this."; \
	  echo "To name one that you have, add PYTHON=/path/to/python."; exit 1; } >&2; \
	[ ! -e "$(VENV)" ] || ours || empty || { \
	  echo "$(VENV) does not run Python $(VERSION), and fedsemi did not make it, so it is left as it is."; \
	  echo "Move it away, or name another folder with VENV=.venv-$(VERSION)."; exit 1; } >&2; \
	"$$python" -m venv --clear "$(VENV)" && touch "$(VENV)/.made-by-fedsemi"

# GPU images lag, so these tests run from the source tree on the image's own Python and torch. DEVICE=cpu tries them out.
DEVICE ?= cuda
GPU_PYTHON ?= python3
GPU_VERSION ?= 3.12
GPU_PATH = $(CURDIR):$(CURDIR)/build/source:$(CURDIR)/.gpu-packages/$$($(GPU_PYTHON) -V | cut -d' ' -f2 | cut -d. -f1,2)

test-gpu:
	@mkdir -p build/source && ln -sfn ../../scenarios build/source/fedsemi_scenarios
	PYTHONPATH="$(GPU_PATH)" $(GPU_PYTHON) -m pytest -m cuda --device $(DEVICE) tests/runner/test_devices.py
	PYTHONPATH="$(GPU_PATH)" $(GPU_PYTHON) benchmarks/gpu.py $(DEVICE)

# The small libraries that such images lack, to take along where there is no network.
GPU_PACKAGES = annotated-types beautifulsoup4 dm-tree dp-accounting opacus pydantic \
	pydantic-core soupsieve tomli-w typing-inspection

gpu-packages:
	$(GPU_PYTHON) -m pip install --quiet --upgrade --no-compile --no-deps --only-binary :all: \
	  --python-version $(GPU_VERSION) $(foreach glibc,17 27 28 34,--platform manylinux_2_$(glibc)_x86_64) \
	  --platform manylinux2014_x86_64 --constraint constraints.txt --target .gpu-packages/$(GPU_VERSION) $(GPU_PACKAGES)
