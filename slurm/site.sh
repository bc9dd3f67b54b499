# shellcheck shell=bash disable=SC2034
# Your site's settings: the one file in this folder that you need to edit.

# What slurm/submit asks sbatch for. An empty value leaves the choice to SLURM.
PARTITION=
ACCOUNT=
GPUS_PER_NODE=4  # may name a kind, as in h100:4; 0 for nodes without GPUs
RANKS_PER_NODE=4 # one for each GPU
CPUS_PER_RANK=4  # best the node's cores divided by its GPUs
SBATCH_FLAGS=()  # any others, such as (--qos=long --mem=0)

# srun's --mpi option. Empty picks pmi2 for MPICH, pmix for Open MPI, and SLURM's default for any other library.
MPI_PLUGIN=${SLURM_MPI_TYPE:-}

# Runs at the start of each job. Without changes, a job has the environment that it was submitted from.
set_up_environment() {
    # module load cuda openmpi
    # source "$HOME/distgemm/.venv/bin/activate"
    # export NCCL_SOCKET_IFNAME=ib0
    PYTHON=${PYTHON:-python3}
}
