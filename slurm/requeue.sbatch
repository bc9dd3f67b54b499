#!/usr/bin/env bash
# A file product that may outlast its time limit: it saves, is requeued, and goes on. The arguments go to `run`.
#
#   slurm/submit --nodes=4 --time=04:00:00 slurm/requeue.sbatch A.npy B.npy -o D.npy --verify
#
# slurm/submit overrides the lines below with site.sh. Plain sbatch takes them as they are.
#SBATCH --job-name=distgemm-requeue
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

seconds_to_save=150 # less than the warning above
most_requeues=${MOST_REQUEUES:-20}
is_warned=false
trap is_warned=true USR1

set -e
# SLURM runs a copy of this file, so it has to be asked where the original lies.
script=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%o)
source "${DISTGEMM_SLURM:-$(dirname "${script%%.sbatch*}")}/common.sh"

restarts=${SLURM_RESTART_COUNT:-0}
if ! $is_warned; then
    # In the background, since a shell takes signals only between its commands or in `wait`.
    "${SRUN[@]}" "${DISTGEMM[@]}" run --resume "$@" &
    step=$!
    while ! $is_warned && kill -0 $step 2>/dev/null; do sleep 1; done

    if $is_warned; then
        echo "The time limit is near, so the product saves what it has." >&2
        kill -USR1 $step 2>/dev/null || true # srun passes it on to the ranks
    fi
    # A step that does not stop in time loses only its unfinished part.
    deadline=$((SECONDS + seconds_to_save))
    while kill -0 $step 2>/dev/null && [ $SECONDS -lt $deadline ]; do sleep 1; done
    if ! kill -0 $step 2>/dev/null; then
        wait $step && exit
        status=$?
        # Only the warning leads to a requeue. A cancelled job saves too, but must not come back.
        $is_warned || exit $status
    fi
fi

if [ "$restarts" -ge "$most_requeues" ]; then
    echo "Not finished after $restarts requeues. Submit the job again to go on, with a longer --time." >&2
    exit 75
fi
echo "Requeue $((restarts + 1)) of at most $most_requeues." >&2
scontrol requeue "$SLURM_JOB_ID"
