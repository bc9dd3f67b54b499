#!/usr/bin/env bash
# Runs a command on this node with one bound rank for each GPU, or for each core if there is no GPU.
#
#   launch/local.sh python -m distgemm run A.npy B.npy -o D.npy
#   RANKS=4 launch/local.sh python my_program.py
#
# PYTHON names a Python that has distgemm (default: python3).
set -euo pipefail

if [ $# -eq 0 ] || ! [[ ${RANKS:-1} =~ ^[1-9][0-9]*$ ]]; then
    echo "usage: [RANKS=N] $0 COMMAND [ARGUMENT...]" >&2
    exit 2
fi
here=$(dirname "$(realpath "$0")")
ranks=${RANKS:-$("${PYTHON:-python3}" "$here/placement.py" ranks)}
exec mpirun -n "$ranks" "$here/bind.sh" "$@"
