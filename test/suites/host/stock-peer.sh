#!/bin/bash
# ROCm memory, and a peer that has only stock UCX without ROCm.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
# shellcheck source=test/mpi/jobs.sh
source "$top/test/mpi/jobs.sh"

# The latency tests send both ways.
to_stock_peer() { # FLAG...
    with_build --sim cuda,rocm skua_perftest --local -t tag_bw,tag_lat,ucp_am_bw,ucp_am_lat -m rocm --peer-mem host \
        --peer-env UCX_MODULE_DIR -s 8,1M,5000001 -n 2 -w 0 --verify "$@"
}
check "messages go both ways through shared memory" to_stock_peer
UCX_TLS=^sm check "and through TCP" to_stock_peer
UCX_SKUA_RUN=y check "and under skua_run's defaults" to_stock_peer
check "in peer-failure mode it can send" to_stock_peer -e -t tag_bw
check_fails "a long message to it then ends with an error" 'failed: ' to_stock_peer -e -t tag_lat
UCX_RNDV_PIPELINE_ERROR_HANDLING=y check "unless UCP may use its pipeline" to_stock_peer -e

cause_is_named() {
    rm -f "$scratch/output"
    to_stock_peer -s 1M --timeout 60 >"$scratch/output" 2>&1 &
    until grep -s 'skua: .*no peer .* loaded skua.*Fix: .*UCX_RNDV_THRESH=inf' "$scratch/output"; do
        kill -0 $!
        sleep 0.2
    done
}
uncounted=^skua_peers
UCX_RNDV_THRESH=64K check "a rendezvous that a setting forces is explained" cause_is_named
UCX_SELF_DEVICES=$uncounted check "so is one to a peer that skua has not seen" cause_is_named
UCX_SELF_DEVICES=$uncounted UCX_RNDV_THRESH=inf check "the fix that is named makes it work" to_stock_peer -t tag_bw

# UCP's choices for ROCm memory between two processes with skua.
choices() { # SETTING...
    rm -f "$scratch"/log.*
    with_build --sim cuda,rocm env UCX_LOG_FILE="$scratch/log.%p" UCX_PROTO_INFO=y "$@" \
        skua_perftest --local -t tag_lat,ucp_am_bw -m rocm --peer-mem host -s 1M -n 2 -w 0 --verify >&2
    sed -n 's/^[^|]*|/|/p' "$scratch"/log.* | sed 's/cfg#[0-9]*//' | tr -s ' ' | sort -u
}
same_as_uncounted() { # SETTING...
    choices "$@" UCX_SELF_DEVICES="$uncounted" >"$scratch/uncounted"
    grep rendezvous "$scratch/uncounted"
    choices "$@" | diff "$scratch/uncounted" -
}
check "peers with skua keep their protocols" same_as_uncounted
check "so they do through TCP" same_as_uncounted UCX_TLS=^sm,skua_shm UCX_SELF_NUM_DEVICES=3

# Two ROCm ranks and a host rank, which all send to themselves too.
ranks_that_see_stock() { # COUNT HOST_RANK_PREFIX...
    local rank=("$program" "rocm,rocm,host" send send-to-self)
    UCX_LOG_LEVEL=diag with_build --sim rocm env -u UCX_MODULE_DIR skua_run "$mpiexec" -n 2 "${rank[@]}" \
        : -n 1 "${@:2}" "${rank[@]}" | tee "$scratch/job" | expect_steps gpu send send-to-self
    [[ $(grep -c 'a peer has not loaded skua' "$scratch/job") == "$1" ]]
}
use_mpi openmpi || exit 0
check "an MPI job with one rank that lacks skua" ranks_that_see_stock 2 env -u UCX_MODULE_DIR -u LD_PRELOAD
check "no rank with skua is taken for one without" ranks_that_see_stock 0 env
