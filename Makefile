PYTHON ?= python3
# "gpu" takes faiss-gpu in place of faiss-cpu.
EXTRA ?= cpu
BIN := .venv/bin

.PHONY: install demo lint docs test gpu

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

docs: install
	$(BIN)/mkdocs build --strict

test: lint docs
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

# On a machine with a GPU: make gpu EXTRA=gpu CIFAR=folder
gpu: install
	$(if $(CIFAR),,$(error set CIFAR to a folder with CIFAR-10's train/ and test/, a folder per class))
	$(BIN)/python benchmarks/speed --device cuda
	$(BIN)/pytest tests/test_gpu.py
	$(BIN)/ensemble-plugins compare classification/published_quick_cifar10 --data "$(CIFAR)" --device cuda
