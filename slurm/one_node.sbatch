#!/usr/bin/env bash
# One node, one rank for each GPU. The arguments go to distgemm; without any it verifies each split.
#
#   slurm/submit slurm/one_node.sbatch run A.npy B.npy -o D.npy --verify
#
# slurm/submit overrides the lines below with site.sh. Plain sbatch takes them as they are.
#SBATCH --job-name=distgemm
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=00:30:00

set -e
# SLURM runs a copy of this file, so it has to be asked where the original lies.
script=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%o)
source "${DISTGEMM_SLURM:-$(dirname "${script%%.sbatch*}")}/common.sh"

"${SRUN[@]}" "${DISTGEMM[@]}" "$@"
