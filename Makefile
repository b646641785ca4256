PYTHON ?= python3
# Bytecode halves the start of every server.
unexport PYTHONDONTWRITEBYTECODE
BIN := .venv/bin

NEWEST := .venv/sglang-1.0.1
ON_NEWEST := PYTHONPATH=$(CURDIR)/$(NEWEST) SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK=1
PYTEST := $(BIN)/python -m pytest
# These meet no SGLang, or take minutes to repeat what the servers' tests show.
ON_ONE_RELEASE := allreduce_contest bench build cli governor_policy gqa grammar_walk kernel \
	memory_estimate plan tree tuning verify_attention verify_simulated
ON_EACH_RELEASE := $(ON_ONE_RELEASE:%=--ignore tests/test_%.py)

.PHONY: demo test test-once test-oldest test-newest rehearsal lint kernels

demo: .venv/installed
	$(BIN)/sglang-ddtree demo

test: test-oldest test-newest test-once

test-once: .venv/installed
	$(PYTEST) $(ON_ONE_RELEASE:%=tests/test_%.py)

test-oldest: .venv/installed
	$(PYTEST) $(ON_EACH_RELEASE)

# SGLang 1.0.1's Python, over the compiled packages of 0.5.23.
test-newest: $(NEWEST)/installed
	$(ON_NEWEST) $(PYTEST) $(ON_EACH_RELEASE) -k "not (small_batch_kernels or short_soak or simulated)"

# The shipped Kimi configs, with all of their ranks on one idle GPU of 80 GB or more.
rehearsal: $(NEWEST)/installed
	$(BIN)/python -c "from bench import machine; machine.require_gpu()"
	$(PYTEST) -s tests/test_prefill.py tests/test_rehearsal.py
	$(ON_NEWEST) $(PYTEST) -s tests/test_prefill.py tests/test_rehearsal.py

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
