# shellcheck shell=bash disable=SC2034
# What the jobs share. Settings belong in site.sh.
#
# After this file, "${SRUN[@]}" [SRUN-FLAG...] "${DISTGEMM[@]}" ARGUMENT... runs a command of distgemm on bound ranks,
# and "${SRUN[@]}" "$BIND" PROGRAM runs any other program on them.

HERE=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
source "$HERE/site.sh"
set_up_environment # before -u, which `module` and `activate` scripts may trip over
set -uo pipefail
export PYTHON

plugin=$("$PYTHON" -c '
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
is_cray = "CRAY" in MPI.Get_library_version()
print("" if is_cray else {"MPICH": "pmi2", "Open MPI": "pmix"}.get(MPI.get_vendor()[0], ""))
') || {
    echo "$PYTHON lacks mpi4py or an MPI library; see set_up_environment in $HERE/site.sh" >&2
    exit 2
}
plugin=${MPI_PLUGIN:-$plugin}

# A step gets the job's GPUs unasked. This figure would be wrong for a job that was given --gres as well.
unset SLURM_GPUS_PER_NODE

# Without --kill-on-bad-exit a killed rank hangs the step. Some versions of srun do not inherit --cpus-per-task.
SRUN=(srun --kill-on-bad-exit --export=ALL ${plugin:+"--mpi=$plugin"})
SRUN+=(${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"})
BIND=$HERE/../launch/bind.sh
DISTGEMM=("$BIND" "$PYTHON" -m distgemm)
