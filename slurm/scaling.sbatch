#!/usr/bin/env bash
# Strong and weak scaling from one rank to the whole job, as a table and a plot in the folder scaling-JOBID.
# Strong scaling keeps the product at M x N x K. Weak scaling multiplies M by the number of ranks.
#
#   slurm/submit --nodes=8 slurm/scaling.sbatch [M N K] [FLAG OF bench...]
#
# slurm/submit overrides the lines below with site.sh. Plain sbatch takes them as they are.
#SBATCH --job-name=distgemm-scaling
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=01:00:00

set -e
# SLURM runs a copy of this file, so it has to be asked where the original lies.
script=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%o)
source "${DISTGEMM_SLURM:-$(dirname "${script%%.sbatch*}")}/common.sh"

m=16384 n=16384 k=16384
if [ $# -gt 0 ] && [[ $1 != -* ]]; then
    m=$1 n=${2:-} k=${3:-}
    shift 3 || true
fi
if ! [[ "$m $n $k" =~ ^([1-9][0-9]*( |$)){3}$ && " $*" != *\ --[mnk][\ =]* ]]; then
    echo "usage: scaling.sbatch [M N K] [FLAG OF bench...], with M, N and K as three plain numbers" >&2
    exit 2
fi
folder=scaling-$SLURM_JOB_ID
mkdir -p "$folder"

# measure NODES RANKS-ON-EACH FLAG... A run that fails is marked in the table, and the sweep goes on.
measure() {
    local ranks=$(($1 * $2)) kind
    for kind in strong weak; do
        local rows=$m
        [ $kind = strong ] || rows=$((m * ranks))
        echo "$kind scaling: $rows x $n x $k on $ranks rank(s)" >&2
        # --exact keeps a rank's CPUs the same at every size of step.
        "${SRUN[@]}" --exact --nodes="$1" --ntasks-per-node="$2" --ntasks=$ranks "${DISTGEMM[@]}" bench --json \
            --a-layout sharded:m --b-layout sharded:n --out-layout sharded:m --m "$rows" --n "$n" --k "$k" "${@:3}" \
            >"$folder/$kind-$ranks.json" || true
        if [ $ranks = 1 ]; then
            cp "$folder/strong-1.json" "$folder/weak-1.json"
            break
        fi
    done
}

# The ranks double inside a node, and then the nodes double.
nodes=$SLURM_JOB_NUM_NODES
per_node=$((${SLURM_NTASKS:-nodes * SLURM_NTASKS_PER_NODE} / nodes))
for ((count = 1; count < per_node; count *= 2)); do measure 1 $count "$@"; done
for ((count = 1; count < nodes; count *= 2)); do measure $count $per_node "$@"; done
measure "$nodes" $per_node "$@"

"$PYTHON" "$HERE/scaling.py" "$folder"
