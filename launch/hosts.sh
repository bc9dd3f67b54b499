#!/usr/bin/env bash
# Runs a command on the hosts that a file lists, over ssh, with each rank bound by bind.sh.
#
#   launch/hosts.sh hosts.txt python -m distgemm run A.npy B.npy -o D.npy
#
# A line is `name`, `name:4` or `name slots=4`, and # starts a comment. A name alone gets one rank for each of its GPUs,
# or for each core if it has none. Lines with one name add up, and there a name alone counts 1, as in $PBS_NODEFILE.
# Every host needs this folder, the working folder and the Python environment at the same paths.
#
# PYTHON names a Python that has distgemm (default: python3). FORWARD names more variables to pass to the ranks.
set -euo pipefail

refuse() {
    echo "$0: $1" >&2
    exit 2
}

[ $# -ge 2 ] || refuse "usage: $0 HOSTFILE COMMAND [ARGUMENT...]"
here=$(dirname "$(realpath "$0")") file=$1
shift
[ -r "$file" ] && [ ! -d "$file" ] || refuse "cannot read the host file $file"

hosts=() number=0
declare -A ranks is_counted
form='^[[:space:]]*([[:alnum:]_][[:alnum:]_.-]*)((:|[[:space:]]+slots=)([1-9][0-9]{0,5}))?'
form+='([[:space:]]+max[-_]slots=[0-9]+)?[[:space:]]*$'
while IFS= read -r line || [ -n "$line" ]; do
    number=$((number + 1)) line=${line%%#*}
    line=${line#$'\xef\xbb\xbf'}
    [[ $line =~ [^[:space:]] ]] || continue
    [[ $line =~ $form ]] || refuse "$file, line $number: '$line' is not \`name\`, \`name:4\` or \`name slots=4\`"
    host=${BASH_REMATCH[1]} count=${BASH_REMATCH[4]}
    is_counted[$host]=$count${ranks[$host]:-}
    [ -n "${ranks[$host]:-}" ] || hosts+=("$host")
    ranks[$host]=$((${ranks[$host]:-0} + ${count:-1}))
done <"$file"
[ ${#hosts[@]} -gt 0 ] || refuse "$file lists no host"

PYTHON=$(command -v "${PYTHON:-python3}") || refuse "found no Python; name one that has distgemm with PYTHON=..."
export PYTHON
mpirun=$(command -v mpirun) || refuse "found no mpirun; load your site's MPI, or install distgemm's mpich extra"

# A list of this host's GPUs says nothing about the others'.
unset CUDA_VISIBLE_DEVICES
if [[ $("$mpirun" --version 2>&1) =~ Open\ MPI|OpenRTE ]]; then
    # Open MPI passes on only the variables that it is told to. MPICH passes on all.
    options=(--bind-to none) hosts_flag=--host
    usual='^(PATH$|PYTHON|(LD|DISTGEMM|NCCL|CUDA|CUPY|UCX|FI|OMP|OPENBLAS|MPI4PY)_)'
    for name in $(compgen -e); do
        if [[ $name =~ $usual || " ${FORWARD:-} " = *" $name "* ]]; then
            options+=(-x "$name")
        fi
    done
else
    options=() hosts_flag=-hosts
fi

# Sets `placement` to mpirun's options for the hosts that are named.
place() {
    local host list="" total=0
    for host in "$@"; do
        list+=${list:+,}$host:${ranks[$host]} total=$((total + ranks[$host]))
    done
    placement=("$hosts_flag" "$list" -n "$total")
}

# Each host without a count is asked for its own, since this one may be a login node without GPUs.
unknown=()
for host in "${hosts[@]}"; do
    [ -n "${is_counted[$host]}" ] || unknown+=("$host")
done
if [ ${#unknown[@]} -gt 0 ]; then
    place "${unknown[@]}"
    # shellcheck disable=SC2016 # expanded on the hosts
    ask='count=$("$PYTHON" "$0" ranks) && echo "ranks ${OMPI_COMM_WORLD_RANK:-$PMI_RANK} $count"'
    answers=$("$mpirun" "${options[@]}" "${placement[@]}" sh -c "$ask" "$here/placement.py" </dev/null) ||
        refuse "cannot run $PYTHON with distgemm on all of ${unknown[*]}${answers:+: $answers}"
    for index in "${!unknown[@]}"; do
        answer="ranks $index ([0-9]+)"
        [[ $answers =~ $answer ]] || refuse "${unknown[$index]} did not say how many ranks suit it; give it a count"
        ranks[${unknown[$index]}]=${BASH_REMATCH[1]}
    done
fi

place "${hosts[@]}"
exec "$mpirun" "${options[@]}" "${placement[@]}" "$here/bind.sh" "$@"
