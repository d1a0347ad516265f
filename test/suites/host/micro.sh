#!/bin/bash
# The microbenchmarks run, and notice faults. No case here judges a speed.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"

briefly() { with_build --sim cuda,rocm "$build/skua_micro" --benchmark_min_time=0.0001 "$@"; }

# The largest cache is slow to fill, so one vendor does that.
all_run() {
    briefly --benchmark_filter=-rocm/.*/100000/ --benchmark_format=json >"$scratch/micro.json"
    jq -e '.benchmarks | all(.error_occurred != true and .iterations > 0) and
        ([.[].name | split("/")[0]] | unique) ==
            ["buffer_id", "cache", "classify", "detection", "export", "idle_progress", "staging"] and
        any(.name | test("cache/cuda/hit_all/100000")) and any(.name | test("staging/rocm")) and
        ([.[].name | select(startswith("classify/cuda"))] | length) == 5' "$scratch/micro.json"
}
check "every benchmark runs without an error" all_run

failing() { SKUA_SIM_FAIL=$1 briefly "--benchmark_filter=$2"; }
check_fails "a refused export is an error" 'ERROR OCCURRED.*cuMemGetHandleForAddressRange' \
    failing cuMemGetHandleForAddressRange export/cuda/64K
check_fails "a buffer that is not cached is an error" 'a hit was a miss|a miss was a hit|not zero-copy' \
    failing cuPointerSetAttribute cache/cuda/miss/10/
check_fails "a failed copy is an error" 'a put failed' failing 'async:1+' staging/cuda/1048576/window:1/
check_output "a GPU without GPUDirect RDMA is named" '^left out cache/cuda: ' \
    env SKUA_SIM_NO_GDR=all "$top/contrib/with-build" --sim cuda "$build/skua_micro" --benchmark_min_time=0.0001 \
    --benchmark_filter=classify/cuda/
