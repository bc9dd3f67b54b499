#!/usr/bin/env bash
# Several nodes, one rank for each GPU. The arguments go to distgemm; without any it verifies each split.
# `info` goes first, on standard error, so that the log shows where the ranks ran, the links' rates and any problem.
#
#   slurm/submit --nodes=8 slurm/many_nodes.sbatch run A.npy B.npy -o D.npy --verify
#
# slurm/submit overrides the lines below with site.sh. Plain sbatch takes them as they are.
#SBATCH --job-name=distgemm
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=01:00:00

set -e
# SLURM runs a copy of this file, so it has to be asked where the original lies.
script=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%o)
source "${DISTGEMM_SLURM:-$(dirname "${script%%.sbatch*}")}/common.sh"

if [ "${1:-}" != info ]; then
    "${SRUN[@]}" "${DISTGEMM[@]}" info >&2 || echo "info failed; the job goes on without it" >&2
fi
"${SRUN[@]}" "${DISTGEMM[@]}" "$@"
