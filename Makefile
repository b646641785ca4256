PYTHON ?= python3
# Bytecode halves the start of every server.
unexport PYTHONDONTWRITEBYTECODE
BIN := .venv/bin

# The tests of the docs and of the table of hooks also read this release's source.
NEWEST := .venv/sglang-1.0.1
ON_NEWEST := PYTHONPATH=$(CURDIR)/$(NEWEST) SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK=1
PYTEST := $(BIN)/python -m pytest
# These meet SGLang, so they run on each release.
ON_EACH_RELEASE := tests/startup tests/server
# These compile for every architecture, or run whole benchmarks.
SLOW_OPS := build tuning verify_simulated

.PHONY: demo rehearsal drift lint kernels
.PHONY: test test-logic test-servers test-all test-once test-oldest test-newest

demo: .venv/installed
	$(BIN)/sglang-ddtree demo

test: $(NEWEST)/installed
	$(MAKE) --jobs 2 --output-sync --keep-going test-logic test-servers

test-logic: $(NEWEST)/installed
	$(PYTEST) tests/unit tests/ops $(SLOW_OPS:%=--ignore tests/ops/test_%.py) tests/tools/test_docs.py

test-servers: .venv/installed
	$(PYTEST) tests/server -k "[ddtree] or [dflash] or test_released"

test-all: test-oldest test-newest test-once

test-once: $(NEWEST)/installed
	$(PYTEST) tests/unit tests/ops tests/tools

test-oldest: $(NEWEST)/installed
	$(PYTEST) $(ON_EACH_RELEASE)

# SGLang 1.0.1's Python, over the compiled packages of 0.5.23.
test-newest: $(NEWEST)/installed
	$(ON_NEWEST) $(PYTEST) $(ON_EACH_RELEASE) -k "not (small_batch_kernels or short_soak or simulated)"

# The shipped Kimi configs, with all of their ranks on one idle GPU of 80 GB or more.
rehearsal: $(NEWEST)/installed
	$(BIN)/python -c "from bench.lib import machine; machine.require_gpu()"
	$(PYTEST) -s tests/server/test_prefill.py tests/server/test_rehearsal.py
	$(ON_NEWEST) $(PYTEST) -s tests/server/test_prefill.py tests/server/test_rehearsal.py

# What SGLANG, a version or a folder, changes at the points that we touch.
drift: .venv/installed
	$(BIN)/python -m sglang_ddtree.compat.drift $(SGLANG)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

kernels: .venv/installed
	$(BIN)/sglang-ddtree build --arch sm_120

# uv installs SGLang several times faster than pip, but takes the pre-release that SGLang needs
# only when it is named.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --python $(BIN)/python \
		--editable '.[test,lint]' sglang==0.5.23 'flash-attn-4>=4.0.0b18'
	touch $@

$(NEWEST)/installed: .venv/installed
	$(BIN)/uv pip install --python $(BIN)/python --no-deps --target $(NEWEST) \
		sglang==1.0.1 meteorjson blake3
	touch $@
