PYTHON ?= python3
BIN := .venv/bin
EXTRA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)
OLDEST_RAY := $(shell sed -n 's/^ *"ray\[.*\]>=\([0-9.]*\),.*/\1/p' pyproject.toml)
RAY_TESTS ?= tests/launch/on_ray tests/test_cluster_files.py
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: install demo test test-oldest-ray lint test-cluster rehearsal chaos billions bench gpu-check

install: .venv/installed

.venv/installed: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$(EXTRA),dev]'
	$(BIN)/pip install --quiet --no-deps torchrec==1.8.0
	touch $@

demo: install
	$(BIN)/ctrdist demo

# OpenMP's idle threads would spin, and starve the tests that run beside them.
test: install
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadgroup

test-oldest-ray: .venv/oldest-ray/installed
	PYTHONPATH=$(CURDIR)/.venv/oldest-ray OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest $(RAY_TESTS)

# Ray alone. First on PYTHONPATH, it hides the installed one, also from Ray's own processes.
.venv/oldest-ray/installed: .venv/installed
	rm -rf .venv/oldest-ray
	$(BIN)/pip install --quiet --no-deps --target .venv/oldest-ray ray==$(OLDEST_RAY)
	touch $@

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-cluster: install
	cluster/namespaces.sh $(BIN)/pytest tests/launch/on_ray/test_cluster.py

rehearsal: install
	$(BIN)/python -m benchmarks.rehearsal

chaos: install
	$(BIN)/python -m benchmarks.chaos

billions: install
	$(BIN)/python -m benchmarks.billions

bench: install .venv/deepctr/installed
	$(BIN)/python -m benchmarks.speed --deepctr .venv/deepctr/bin/python

# An environment of its own, which borrows ours for the very same torch.
.venv/deepctr/installed: .venv/installed
	$(BIN)/python -m venv .venv/deepctr
	.venv/deepctr/bin/pip install --quiet --no-deps deepctr-torch==0.3.0
	for site in .venv/deepctr/lib/*/site-packages; do \
		echo $(CURDIR)/.venv/lib/*/site-packages > $$site/torch.pth; done
	touch $@

# On a machine that has all that ctrdist needs, `python -m benchmarks.gpu_check` does the same.
gpu-check: install
	$(BIN)/python -m benchmarks.gpu_check
