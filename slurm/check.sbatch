#!/usr/bin/env bash
# The acceptance run for a new machine: `distgemm check`, with one rank for each GPU. The arguments go to `check`.
#
#   slurm/submit --nodes=2 slurm/check.sbatch --save machine.json
#
# slurm/submit overrides the lines below with site.sh. Plain sbatch takes them as they are.
#SBATCH --job-name=distgemm-check
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=00:15:00

set -e
# SLURM runs a copy of this file, so it has to be asked where the original lies.
script=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%o)
source "${DISTGEMM_SLURM:-$(dirname "${script%%.sbatch*}")}/common.sh"

# A link that hangs is reported well before the job's time is up.
export DISTGEMM_TIMEOUT=${DISTGEMM_TIMEOUT:-300}
"${SRUN[@]}" "${DISTGEMM[@]}" check "$@"
