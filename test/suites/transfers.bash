# shellcheck shell=bash
# For the suites that try a build or an installation other than the main one.

# Every test of skua_perftest, with every byte checked and no warning but of a downgrade. Over skua's wires,
# they must have carried it. The wire `default` is UCX's own beside skua_shm, which leaves it just the eager sends.
verified() { # WIRE MEMORY PEER_MEMORY COMMAND...
    local output status=0
    output=$("${@:4}" --local -t all -m "$2" --peer-mem "$3" -s 1,4097,300001 --offset 3 -n 3 -w 0 -E sleep \
        --verify --json 2>&1) || status=$?
    echo "$output"
    ((status == 0)) || return 1
    if grep -E 'UCX +(WARN|ERROR)' <<<"$output" | grep -v 'staging instead of zero-copy'; then return 1; fi
    grep '^{' <<<"$output" | jq -se --arg wire "$1" 'length == 21 and all(.verified) and
        if $wire == "default" then all((.bytes | add == 0) == (.size < 300001 and (.test | IN("tag_lat", "ucp_am_lat"))))
        else ($wire | startswith("skua")) == all(.bytes | add > 0) end'
}

# Runs a command with simulated GPUs, and with no other help in finding skua's libraries or UCX's.
# shellcheck disable=SC2154 # lib.sh sets it
bare() { env -i "PATH=$PATH" "LD_LIBRARY_PATH=$build/stage/sim/cuda:$build/stage/sim/rocm" "$@"; }
