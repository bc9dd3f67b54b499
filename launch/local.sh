#!/usr/bin/env bash
# Runs a command on this node with one rank for each GPU, or for each core if there is no GPU.
#
#   launch/local.sh python -m distgemm run A.npy B.npy -o D.npy
#   RANKS=4 launch/local.sh python my_program.py
set -euo pipefail

if [ $# -eq 0 ]; then
    echo "usage: [RANKS=N] $0 COMMAND [ARGUMENT...]" >&2
    exit 2
fi
gpus=$("${PYTHON:-python3}" -c 'from distgemm.runtime.selection import visible_gpus; print(visible_gpus())')
exec mpirun -n "${RANKS:-$((gpus > 0 ? gpus : $(nproc)))}" "$@"
