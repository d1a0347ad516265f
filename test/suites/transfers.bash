# shellcheck shell=bash
# For the suites that try a build or an installation other than the main one.

# Every test of skua_perftest, with every byte checked and no warning. Over skua's wires, they must have carried it.
verified() { # WIRE MEMORY PEER_MEMORY COMMAND...
    local rows status=0
    rows=$("${@:4}" --local -t all -m "$2" --peer-mem "$3" -s 1,4097,1000003 --offset 3 -n 3 -w 0 -E sleep \
        --verify --json 2>&1) || status=$?
    echo "$rows"
    ((status == 0)) && jq -se --arg wire "$1" 'length == 21 and all(.verified) and
        ($wire | startswith("skua")) == all(.bytes | add > 0)' <<<"$rows"
}

# Runs a command with simulated GPUs, and with no other help in finding skua's libraries or UCX's.
# shellcheck disable=SC2154 # lib.sh sets it
bare() { env -i "PATH=$PATH" "LD_LIBRARY_PATH=$build/stage/sim/cuda:$build/stage/sim/rocm" "$@"; }
