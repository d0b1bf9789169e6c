# Overrides follow the target (make bench xla=pipelined); anything else goes in ARGS="...".
PYTHON ?= python3
VENV ?= .venv

has_gpu := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
# CUDA 12's cuBLAS can corrupt data on compute capability 10.x and 11.x. CUDA 13 needs driver 580.
ask_gpus = nvidia-smi --query-gpu=$1 --format=csv,noheader 2>/dev/null
needs_cuda13 = $(shell $(call ask_gpus,compute_cap) | grep -E '^1[01]\.')
old_driver = $(shell $(call ask_gpus,driver_version) | grep -E '^([0-4][0-9]|5[0-7])[0-9]\.')
ifndef CUDA
CUDA := $(if $(and $(has_gpu),$(needs_cuda13)),$(if $(old_driver),12,13),12)
endif
has_docker = $(shell docker compose version >/dev/null 2>&1 && docker info >/dev/null 2>&1 && echo yes)
# The Compose service to run in (jax or cpu), or `local`.
ifndef RUNNER
RUNNER := $(if $(and $(has_gpu),$(has_docker)),jax,local)
endif

# Every lower-case variable of the command line is a Hydra override, quoted for the shell.
capitals := $(addsuffix %,A B C D E F G H I J K L M N O P Q R S T U V W X Y Z)
given := $(foreach v,$(.VARIABLES),$(if $(findstring command line,$(origin $v)),$v))
# A line end would end the recipe's command, so the shell takes it from a variable.
define JAXRIG_NEWLINE


endef
export JAXRIG_NEWLINE
quoted = '$(subst $(JAXRIG_NEWLINE),'"$$JAXRIG_NEWLINE"',$(subst ','\'',$1))'
overrides := $(foreach v,$(sort $(filter-out $(capitals),$(given))),$(call quoted,$v=$(value $v)))
unexport $(filter-out $(capitals),$(given)) ARGS

# A command that jaxrig suggests is spelt for make.
export JAXRIG_COMMAND := make

base := $(VENV)/.runtime
cuda := $(VENV)/.cuda$(CUDA)
dev := $(VENV)/.dev
peer := $(VENV)-peer
ifeq ($(RUNNER),local)
SETUP := $(base) $(if $(has_gpu),$(cuda))
compiler := $(cuda)
JAXRIG := $(VENV)/bin/jaxrig
else
# The entrypoint becomes this user, groups and all. For root, and under a rootless engine, it takes
# the owner of the checkout.
rootless := $(shell docker info 2>/dev/null | grep rootless)
run_as := $(filter-out 0:%,$(if $(rootless),,$(shell id -u):$(shell id -g)))
JAXRIG := JAXRIG_RUN_AS=$(run_as) JAXRIG_GROUPS="$$(id -G)" CUDA=$(CUDA) docker compose run --rm $(RUNNER)
endif
pytest := $(VENV)/bin/python -m pytest

# Two tests at a time, one file to a worker, since the tests of a file share their jobs.
# tests/conftest.py orders the files.
pytest_pairs := $(pytest) -n 2 --dist loadfile --no-loadscope-reorder
no_services := not docker and not scheduler

.PHONY: help run export generate env doctor bench plan tune explain gpu-report bundle docs \
	benchmark-recipes benchmark-rewrite benchmark-fine-tuning benchmark-calibration benchmark-peer \
	benchmark-fitting test test-quick test-slow test-gpu test-docker test-schedulers lint

help: ## this list
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-22s %s\n", $$1, $$2}' Makefile

run: $(SETUP) ## train, in the container where there are Docker and GPUs
export: $(SETUP) ## write a checkpoint as a Hugging Face folder
generate: $(SETUP) ## answer generate.prompt from a checkpoint, an export or a pretrained model
env: $(SETUP) ## show the settings and where each came from
doctor: $(SETUP) ## check this host
bench: $(SETUP) ## compare settings by running them
plan: $(SETUP) $(compiler) ## compile for GPUs that need not be present
tune: $(SETUP) $(if $(findstring target.gpu,$(given) $(value ARGS)),$(compiler)) ## search for settings
explain: $(SETUP) ## where the time of a traced run went: ARGS=outputs/run-...
run export generate env doctor bench plan tune explain:
	@$(JAXRIG) $@ $(overrides) $(value ARGS)

benchmark-recipes: $(base) $(cuda) ## estimate xla=auto against the published recipes
	@$(VENV)/bin/python benchmarks/recipes.py $(value ARGS)

benchmark-rewrite: $(base) $(cuda) ## estimate what rewrite=fast gains on three programs
	@$(VENV)/bin/python benchmarks/rewrite.py $(value ARGS)

benchmark-fitting: $(base) $(cuda) ## estimate rewrite=auto on a script that outgrows one GPU
	@$(VENV)/bin/python benchmarks/fitting.py $(value ARGS)

benchmark-fine-tuning: $(base) $(cuda) ## estimate LoRA on one GPU; ARGS=--part=preparing times the data
	@$(VENV)/bin/python benchmarks/fine_tuning.py $(value ARGS)

benchmark-calibration: $(base) $(cuda) ## compare plan's estimates with published measurements
	@$(VENV)/bin/python benchmarks/calibration.py $(value ARGS)

benchmark-peer: $(base) $(if $(has_gpu),$(cuda)) $(peer)/.ready ## measure jaxrig beside PyTorch
	@$(VENV)/bin/python benchmarks/peer.py --python $(peer)/bin/python $(value ARGS) $(overrides)

# PyTorch is a long download, so it is installed only when its part comes.
gpu-report: $(dev) $(cuda) ## measure this host's GPUs, part by part: ARGS=--part=run for one
	@$(VENV)/bin/python benchmarks/gpu_report.py --python $(peer)/bin/python \
		--peer-setup 'make --silent $(peer)/.ready' $(value ARGS) $(overrides)

bundle: $(base) ## wheels in dist/bundle, for a host with JAX and no network
	@rm -rf dist/bundle
	@$(VENV)/bin/python deploy/bundle.py

docs: $(base) $(cuda) ## write the reference of settings and the pictures anew
	@$(VENV)/bin/python docs/tools/reference.py
	@$(VENV)/bin/python docs/tools/architecture.py
	@$(VENV)/bin/python docs/tools/plan_report.py

test: $(dev) $(cuda) ## the tests that need no GPU, Docker or scheduler, but for the slow ones
	$(pytest_pairs) -m 'not slow and $(no_services)' $(value ARGS)

test-quick: $(dev) ## the tests that start no ranks and compile nothing
	$(pytest_pairs) -m 'not (ranks or compiler or processes or stand_in or slow or gpu) and $(no_services)' $(value ARGS)

test-slow: $(dev) $(cuda) ## the heaviest tests
	$(pytest_pairs) -m 'slow and $(no_services)' $(value ARGS)

test-gpu: $(dev) $(cuda) ## the tests that need a GPU
	$(pytest) -m gpu $(value ARGS)

test-docker: $(dev) ## build the image and run it with Compose
	$(pytest) -m docker $(value ARGS)

test-schedulers: $(dev) ## run under a real Slurm and mpirun (as root)
	$(pytest) -m scheduler $(value ARGS)

lint: $(dev) ## ruff on all code, mypy on the source
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

pip := $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check

$(base): pyproject.toml requirements/runtime.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jaxrig needs Python 3.11 or newer: set PYTHON=")'
	@echo "setting up $(VENV)" >&2
	@$(PYTHON) -m venv $(VENV) >&2
	@$(pip) -r requirements/runtime.txt >&2
	@$(pip) --no-deps --editable . >&2
	@touch $@

$(dev): requirements/dev.txt $(base)
	@echo "installing $<" >&2
	@$(pip) -r $< >&2
	@touch $@

# JAX's two CUDA builds cannot share an environment, so the other one goes first.
other_cuda := cuda$(if $(filter 13,$(CUDA)),12,13)
$(cuda): requirements/cuda$(CUDA).txt $(base)
	@[ ! -e $(VENV)/.$(other_cuda) ] || $(VENV)/bin/python -m pip uninstall --quiet --yes -r requirements/$(other_cuda).txt >&2
	@rm -f $(VENV)/.$(other_cuda)
	@echo "installing $<" >&2
	@$(pip) -r $< >&2
	@touch $@

$(peer)/.ready: requirements/peer.txt
	@echo "installing $<" >&2
	@$(PYTHON) -m venv $(peer) >&2
	@$(peer)/bin/python -m pip install --quiet --disable-pip-version-check -r $< >&2
	@touch $@
