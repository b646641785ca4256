PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint kernels

demo: .venv/installed
	$(BIN)/sglang-ddtree demo

test: .venv/installed
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

kernels: .venv/installed
	$(BIN)/sglang-ddtree build --arch sm_120

# uv installs SGLang several times faster than pip, but takes the pre-release that SGLang needs
# only when it is named. Bytecode halves the start of every server.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode \
		--editable '.[test,lint]' 'flash-attn-4>=4.0.0b18'
	touch $@
