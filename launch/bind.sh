#!/usr/bin/env bash
# Binds a rank to one GPU, and to the cores and memory near it. It stands between the launcher and the command.
#
#   mpirun -n 8 launch/bind.sh python -m distgemm info
#   srun --mpi=pmix launch/bind.sh ./my_program
#
# PYTHON names a Python that has distgemm (default: python3).
set -euo pipefail

if [ $# -eq 0 ]; then
    echo "usage: mpirun|srun [OPTION...] $0 COMMAND [ARGUMENT...]" >&2
    exit 2
fi
words=$("${PYTHON:-python3}" "$(dirname "$(realpath "$0")")/placement.py" prefix </dev/null)
read -ra prefix <<<"$words"
exec "${prefix[@]}" "$@"
