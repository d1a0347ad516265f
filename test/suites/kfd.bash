# shellcheck shell=bash disable=SC2154 # lib.sh sets its variables
# For the suites that run on AMD's real runtime, with the stand-in for /dev/kfd.

kinds=(rocm rocm-vmm rocm-pool rocm-fine rocm-uncached rocm-managed rocm-pinned rocm-registered)

# Chooses the release for the cases that follow. Fails, with a skip, where it cannot run.
on_rocm() { # RELEASE
    export SKUA_SIM_ROCM=$1
    if [[ ! -e $build/stage/sim/libskuasimkfd.so ]]; then
        skip "ROCm $1" "this build has no stand-in for /dev/kfd (--with-kfd-headers)"
    elif [[ ! -e $SKUA_DEPS/rocm-$1/lib/libamdhip64.so ]]; then
        skip "ROCm $1" "it is not installed (contrib/deps rocm $1)"
    else
        return 0
    fi
    return 1
}

# The first memory sends, puts and gets, and the second receives and is the target. The largest size spans
# VMM chunks. Anything else in the output is a failure, but for the warning about a peer that is slow to start,
# and a line with $expected.
transfer() { # WIRE MEMORY PEER_MEMORY [SIZES]
    local sizes=${4:-1,4097,2200001} commas
    commas=${sizes//[^,]/}
    UCX_TLS=$1,skua_cuda,skua_rocm with_build --sim "${sims:-kfd}" skua_perftest --local -m "$2" --peer-mem "$3" \
        -t "${tests:-tag_bw,ucp_put_bw,ucp_get}" -s "$sizes" --offset 3 -n 2 -w 0 --verify --json 2>&1 |
        grep -v -e 'memory is waiting, and no peer' ${expected:+-e "$expected"} | tee "$scratch/rows"
    jq -se --argjson sizes $((${#commas} + 1)) 'length >= $sizes and length % $sizes == 0 and all(.verified)' "$scratch/rows"
}

by_route() { # ROUTE WIRE MEMORY PEER_MEMORY [SIZES]
    transfer "${@:2}"
    jq -se --arg route "$1" 'all(.bytes[$route] >= .size)' "$scratch/rows"
}

zero_copy() { # MEMORY PEER_MEMORY SIZES
    UCX_SKUA_ROUTES=dmabuf by_route dmabuf skua_rc "$@"
    jq -se 'all(.bytes.staged == 0)' "$scratch/rows"
}

every_kind() { # WIRE
    local index peer
    for index in "${!kinds[@]}"; do
        peer=${kinds[(index + 1) % ${#kinds[@]}]}
        check "ROCm $SKUA_SIM_ROCM: ${kinds[index]} to $peer over $1" transfer "$1" "${kinds[index]}" "$peer"
    done
}

# Left out: the tests that fail HSA's calls, and one that would count the stand-in's own naps.
behaviour() { # ROUTE FILTER
    UCX_SKUA_ROUTES=$1,staged limit=300 check_gtest "ROCm $SKUA_SIM_ROCM: the wire's contract by $1" \
        with_build --sim kfd "$build/wire_test" \
        --gtest_filter="$2-Drivers*:Routes*:Huge*:Lanes*:*ThatFailsWhile*:*NeedNotProgressAndThenSleeps*"
}

unit_tests() { # NAME FILTER
    limit=120 check_gtest "ROCm $SKUA_SIM_ROCM: $1" with_build --sim kfd "$build/rocm_test" --gtest_filter="$2"
}
