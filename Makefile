PYTHON ?= python3
BIN := .venv/bin
CONDA := $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))
SOURCES := pyproject.toml setup.py $(wildcard shardflow/native/*.[ch])
ifeq ($(origin PYTHON),command line)
GPU_PYTHON := $(PYTHON)
GPU_NEEDS := extension
else
GPU_PYTHON := $(BIN)/python
GPU_NEEDS := .venv/.dev
endif

.PHONY: extension demo test test-gpu lint docs bench bench-gpu dist minio azurite

demo: .venv/.core
	$(BIN)/python examples/demo.py

test: lint minio azurite .cache/webdataset-0.2.86 .cache/tokenizers-1.0.1 .cache/ray
	$(BIN)/pytest -n 2 --dist worksteal

# With PYTHON=, they run on an environment that is there already, and install nothing.
test-gpu: $(GPU_NEEDS)
	$(GPU_PYTHON) -m pytest -m gpu tests/execute/test_device.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

bench: .venv/.dev minio
	$(BIN)/python -m tools.bench $(if $(PHOTOS),--photos "$(PHOTOS)") $(ARGS)

bench-gpu: $(GPU_NEEDS:.dev=.core)
	$(GPU_PYTHON) -m tools.bench.gpu $(if $(PHOTOS),--photos "$(PHOTOS)") $(ARGS)

dist: .venv/.dev
	$(BIN)/python -m tools.dist

extension:
	$(PYTHON) setup.py -q build_ext --inplace

.venv/.core: $(SOURCES)
	@echo "Installing torch and shardflow into .venv. This happens once, and can take minutes."
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install torch==2.13.0 -e .
	touch $@

.venv/.dev: .venv/.core
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

# The version that open_clip pins, beside the current one.
.cache/webdataset-0.2.86: | .venv/.dev
	$(BIN)/pip install -q --no-deps --target $@ webdataset==0.2.86

# The newest version, beside the one that transformers pins.
.cache/tokenizers-1.0.1: | .venv/.dev
	$(BIN)/pip install -q --no-deps --target $@ tokenizers==1.0.1

# Apart, since it needs pandas, whose presence would change what pyarrow does in the other tests.
.cache/ray: | .venv/.dev
	$(BIN)/pip install -q --no-deps --target $@ ray==2.61.0 pandas tensorboardX jsonschema jsonschema-specifications \
		referencing rpds-py

# A real S3 server and docker-compose, for the tests. Without a conda client, those tests skip.
minio:
ifneq ($(CONDA),)
	test -x .cache/tools/bin/minio || \
		$(CONDA) create -y -q -p $(CURDIR)/.cache/tools --override-channels -c conda-forge minio-server docker-compose
endif

# Azure's own emulator. Without npm, its tests skip.
azurite:
ifneq ($(shell command -v npm),)
	test -x .cache/azurite/node_modules/.bin/azurite-blob || \
		npm install --prefix .cache/azurite --silent --no-audit --no-fund --no-update-notifier --ignore-scripts azurite@3.35.0
endif
