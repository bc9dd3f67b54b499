# make run         a verified product with each split, on RANKS ranks
# make test        the tests; with a GPU, on the GPU
# make test-ranks  all of tests/ranks on each count in TEST_RANKS
# make test-long   faults, killed jobs, leaks and fuzzing at full length, NVRTC, the examples, `check`, and 2 and 8 ranks
# make test-gpu    the GPU tests over NCCL and over MPI, in the environment that is active
# make lint        ruff, mypy and shellcheck
# make dev         only installs the tools that the tests and lint need
#
# MPI=site uses the mpirun on the PATH in place of the MPICH wheel.
# CUDA=12, 13 or none overrides the choice that suits the driver and the cards.

PYTHON ?= python3
VENV ?= .venv
RANKS ?= 8
MPI ?= mpich
TEST_RANKS ?= 1 2 3 8
ifndef CUDA
CUDA := $(shell $(PYTHON) -I distgemm/cluster/cuda_version.py 2>/dev/null)
endif

comma := ,
space := $() $()
extras := $(if $(filter site,$(MPI)),,mpich) $(if $(filter 12 13,$(CUDA)),cuda$(CUDA))
ready := $(VENV)/.$(subst $(space),-,$(strip ready for $(extras)))
tools := $(VENV)/.tools
# Installs the checkout with a list of extras, which may be empty.
install = $(VENV)/bin/python -m pip install --quiet --editable ".$(if $(strip $1),[$(subst $(space),$(comma),$(strip $1))])"
in_venv := PATH="$(abspath $(VENV))/bin:$$PATH"
on_ranks := python -m pytest -q --only-mpi
# The tests in which the number of ranks matters most.
distributing := $(foreach name,random_products arrays einsum grouped,tests/ranks/test_$(name).py)
slow_jobs := tests/jobs/test_examples.py tests/jobs/test_check.py

# Open MPI refuses more ranks than cores unless told. These are its settings for versions 4 and 5.
export OMPI_MCA_rmaps_base_oversubscribe ?= 1
export PRTE_MCA_rmaps_default_mapping_policy ?= :oversubscribe

.PHONY: run dev test test-ranks test-long test-gpu lint clean

run: $(ready)
	$(in_venv) mpirun -n $(RANKS) python -m distgemm

dev: $(tools)

test: $(tools)
	$(in_venv) python -m pytest -q -n 2 --dist loadfile tests/unit tests/jobs tests/release tests/native/test_hosts.py \
	  $(addprefix --ignore=,$(slow_jobs))
	$(in_venv) mpirun -n 1 $(on_ranks) tests/ranks
	$(in_venv) mpirun -n 3 $(on_ranks) tests/ranks

test-ranks: $(tools)
	for n in $(TEST_RANKS); do $(in_venv) mpirun -n $$n $(on_ranks) tests/ranks || exit; done

test-long: $(tools)
	$(in_venv) python -m pytest -q -n 2 tests/long $(slow_jobs)
	$(in_venv) mpirun -n 2 $(on_ranks) tests/ranks/test_gradients.py $(distributing)
	$(in_venv) mpirun -n 8 $(on_ranks) $(distributing)

test-gpu: export DISTGEMM_BACKEND = cuda
test-gpu:
	for transport in nccl mpi; do for n in $(TEST_RANKS); do \
	  DISTGEMM_TRANSPORT=$$transport mpirun -n $$n $(PYTHON) -m pytest -q --only-mpi tests/ranks || exit; \
	done; done
	DISTGEMM_TRANSPORT=nccl mpirun -n 5 $(PYTHON) -m pytest -q --only-mpi tests/ranks/test_reproducible.py
	DISTGEMM_TRANSPORT=nccl $(PYTHON) -m pytest -q tests/jobs tests/native
	$(PYTHON) -m pytest -q -m gpu tests/release
	DISTGEMM_TRANSPORT=nccl $(PYTHON) -m pytest -q -m gpu tests/cluster tests/long

lint: $(tools)
	$(in_venv) ruff check .
	$(in_venv) ruff format --check .
	$(in_venv) mypy
	$(in_venv) shellcheck -x -P SCRIPTDIR launch/*.sh slurm/*.sh slurm/*.sbatch slurm/submit .ci/*

# A new choice of extras starts afresh, because a left-over MPICH wheel would shadow the site's MPI.
$(ready): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "distgemm needs Python 3.11 or newer; name one with PYTHON=...")'
	$(if $(wildcard $(VENV)/.ready-*),rm -rf $(VENV))
	$(PYTHON) -m venv $(VENV)
	$(call install,$(extras))
	$(VENV)/bin/python -m compileall -q distgemm
	touch $@

$(tools): $(ready)
	$(call install,dev $(extras))
	$(VENV)/bin/python -m compileall -q tests/support
	touch $@

clean:
	rm -rf $(VENV) build dist .mypy_cache .pytest_cache .ruff_cache
