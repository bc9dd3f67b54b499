#!/usr/bin/env bash
# One node, one rank for each GPU. The arguments go to distgemm; without any it runs its self-check.
#
#   sbatch slurm/one_node.sbatch run A.npy B.npy -o D.npy --verify
#
# Submit from an environment that has distgemm. Flags of sbatch override the lines below.
#SBATCH --job-name=distgemm
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=00:30:00
set -euo pipefail

# The MPICH wheel needs pmi2, and Open MPI needs pmix. Without --kill-on-bad-exit a killed rank hangs the step.
srun --kill-on-bad-exit --mpi="${SLURM_MPI_TYPE:-pmi2}" "${PYTHON:-python3}" -m distgemm "$@"
