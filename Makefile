PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --no-compile --only-binary :all:

# With CUDA=1, as in `make run CUDA=1`, JAX is installed for an NVIDIA GPU.
WITH_CUDA := $(filter 1,$(CUDA))
INSTALLED := $(if $(WITH_CUDA),installed-cuda,installed)

.PHONY: run smoke test lint platforms benchmark gpu-report compile-for-h100

# Train, then score and film. The time limit only matters on a machine that is slower than the one in benchmarks/README.md.
RUN := runs/craftax-$(shell date +%Y%m%d-%H%M%S)
# A GPU's time goes into launching kernels, so it plays and learns in larger batches, and gets a larger budget.
RUN_FLAGS := --preset cpu $(if $(WITH_CUDA),--num-envs 1024 --num-minibatches 16 --total-timesteps 2e7)
run: .venv/ppo.$(INSTALLED)
	$(BIN)/python ppo_trxl_jax.py $(RUN_FLAGS) --max-minutes 8 --run-dir $(RUN)
	$(BIN)/python ppo_trxl_jax.py eval --checkpoint $(RUN) --video $(RUN)/play.gif
	@echo "See $(RUN)/curve.png and $(RUN)/play.gif"

# The quick check after editing a script. `make smoke ONLY=pct` keeps to the tests whose names hold that word.
smoke: .venv/dev.$(INSTALLED)
	$(BIN)/python -m pytest -n 2 -m smoke -k "$(ONLY)"

test: .venv/dev.$(INSTALLED)
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: .venv/dev.$(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

platforms: .venv/dev.$(INSTALLED)
	.ci/platforms

# Every speed figure of ours. Run it on an idle machine. With DATA (see benchmarks/README.md), also those on public maps.
BENCH := $(BIN)/python benchmarks
benchmark: .venv/dev.$(INSTALLED)
	set -e; for each in peak start memory side-by-side; do $(BENCH)/scripts.py $$each; done
	set -e; for script in meta_rl_amago_style mapf_ppo_ray es_world_models_mpi pct_acktr; do for preset in paper cpu; do \
		$(BENCH)/scripts.py profile --script $$script --preset $$preset; done; done
	set -e; for each in speed "speed --num-envs 640 --updates 1" "speed --num-envs 1024 --updates 1" start interrupt \
		"speed --preset cpu --num-envs None --updates 60" "start --preset cpu" pictures "profile --num-envs 64" "profile --preset cpu"; do $(BENCH)/ppo_trxl.py $$each; done
	$(BENCH)/using.py act
	set -e; for each in lake updates long-trials; do $(BENCH)/meta_rl.py $$each; done
	set -e; for each in paper-network ray-workers; do $(BENCH)/mapf.py $$each; done
	set -e; for each in $(if $(DATA),simulator many-agents); do $(BENCH)/mapf.py $$each --data "$(DATA)"; done
	set -e; for each in car-speed doom-speed; do $(BENCH)/pixel_games.py $$each; done
	set -e; for each in dream-speed ranks traffic; do $(BENCH)/world_models.py $$each; done
	set -e; for each in "speed --setting 1" "speed --setting 2" simulator decision large-file; do $(BENCH)/pct.py $$each; done
	set -e; for each in sequences cut-bins large-file; do $(BENCH)/packing.py $$each; done

# Every script on this machine's GPU, as a table for benchmarks/README.md. Without a GPU, nothing is installed.
gpu-report:
	@nvidia-smi --list-gpus >&2 || { echo "make gpu-report needs an NVIDIA GPU, and nvidia-smi finds none" >&2; exit 1; }
	$(MAKE) CUDA=1 .venv/dev.installed-cuda
	$(BENCH)/gpu_report.py

# PPO through XLA's GPU compiler, with the script's FLAGS. That needs no GPU, and its plugin stays out of other runs' way.
COMPILER := .venv/gpu-compiler
compile-for-h100: .venv/ppo.$(INSTALLED) $(COMPILER)
	PYTHONPATH=$(COMPILER) $(BENCH)/compile_for_h100.py $(FLAGS)

$(COMPILER): requirements-cuda.txt | .venv/ppo.$(INSTALLED)
	version=$$($(BIN)/python -c 'import jax; print(jax.__version__)'); $(PIP_INSTALL) --upgrade --no-deps --target $@ \
		jax-cuda13-pjrt==$$version jax-cuda13-plugin==$$version nvidia-cuda-nvcc nvidia-nvvm

# The main script needs only the dependencies in pyproject.toml, at the versions of requirements.txt.
PACKAGES_ppo = -c requirements.txt $(shell $(PYTHON) -c 'import shlex, tomllib; print(shlex.join(tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]))')
PACKAGES_dev = -r requirements-dev.txt

# Craftax requires pygame and ViZDoom pygame-ce, which overwrite each other's files. Only pygame-ce is kept.
.venv/ppo.$(INSTALLED) .venv/dev.$(INSTALLED): .venv/%.$(INSTALLED): pyproject.toml $(wildcard requirements*.txt)
	@$(PYTHON) -c 'import sys; sys.exit(0 if (3, 11) <= sys.version_info < (3, 14) else "PlainRL needs Python 3.11 to 3.13, not %d.%d: make PYTHON=python3.13 ..." % sys.version_info[:2])'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP_INSTALL) $(PACKAGES_$*) $(if $(WITH_CUDA),-r requirements-cuda.txt)
	$(BIN)/python -m pip uninstall --quiet --yes pygame
	$(PIP_INSTALL) --force-reinstall --no-deps -c requirements.txt pygame-ce
	touch $@
