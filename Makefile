PYTHON ?= python3
# "gpu" takes faiss-gpu in place of faiss-cpu.
EXTRA ?= cpu
BIN := .venv/bin

.PHONY: install demo lint test

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[$(EXTRA),dev]"
	@# mmengine asks for the desktop OpenCV, which cannot be imported on a server without libGL.
	$(BIN)/python -c "import cv2" 2>/dev/null || \
		$(BIN)/pip install --force-reinstall --no-deps opencv-python-headless
	touch $@

demo: install
	$(BIN)/ensemble-plugins compare classification/demo --seeds 1
	$(BIN)/ensemble-plugins compare retrieval/demo --seeds 1
	$(BIN)/ensemble-plugins compare detection/demo --seeds 1

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest
