#!/bin/bash
# The GPU runtimes, their memory domain and the copy transport, on UCX's own wires.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
sim=$build/stage/sim

SKUA_REQUIRE_GPU=cuda,rocm check_gtest "both vendors" with_build --sim cuda,rocm "$build/gpu_test"
SKUA_REQUIRE_GPU=cuda UCX_MEM_CUDA_HOOK_MODE=none check_gtest "CUDA alone, without hooks" \
    with_build --sim cuda "$build/gpu_test" --gtest_filter='Domain*/cuda:*Ucp*/cuda'
SKUA_REQUIRE_GPU=cuda check_gtest "CUDA alone, with hooks" \
    with_build --sim cuda "$build/gpu_test" --gtest_filter='Domain*/cuda:*Ucp*/cuda'

# Each side has its own vendor's driver, or none. Anything that UCX logs is a failure.
transfer() { # MEMORY PEER_MEMORY [FLAG...]
    local own=$sim/${1%%-*}:$LD_LIBRARY_PATH peer=$sim/${2%%-*}:$LD_LIBRARY_PATH
    LD_LIBRARY_PATH=$own skua_perftest --local -m "$1" --peer-mem "$2" \
        --peer-env "LD_LIBRARY_PATH=$peer" -t tag_bw,ucp_am_bw,ucp_put_bw,ucp_get \
        -s 1,4097,600001 --offset 3 -n 2 -w 0 --verify --json "${@:3}" 2>&1 | tee "$scratch/rows"
    [[ $(grep -c '"verified":true' "$scratch/rows") == 12 && $(wc -l <"$scratch/rows") == 12 ]]
}

for wire in sm tcp; do
    for pair in cuda:cuda cuda:rocm cuda:host rocm:cuda rocm:rocm rocm:host host:cuda host:rocm; do
        UCX_TLS=$wire,skua_cuda,skua_rocm check "${pair/:/ to } over $wire" transfer "${pair%:*}" "${pair#*:}"
    done
done
export UCX_TLS=sm,skua_cuda
check "one copy transport stands in for the other vendor" transfer cuda host
check "VMM to pool memory, with sleeping workers" transfer cuda-vmm cuda-pool -E sleep
UCX_MODULES=^cuda check "CUDA without UCX's CUDA modules" transfer cuda cuda-managed
SKUA_SIM_CUDA_VERSION=11040 check "an old CUDA driver" transfer cuda cuda
SKUA_SIM_CUDA_VERSION=11040 check_gtest "an old CUDA driver's contexts" \
    with_build --sim cuda "$build/gpu_test" --gtest_filter='*EndOfAContext*:*AfterAReset*:*ClassifiesEach*/cuda'

with_large_pages() { LD_PRELOAD=$sim/liblargepages.so ASAN_OPTIONS=verify_asan_link_order=0:${ASAN_OPTIONS-} "$@"; }
check_gtest "exports with 64 KiB pages" \
    with_large_pages with_build --sim cuda,rocm "$build/gpu_test" --gtest_filter='*Exports*:*Dmabuf*/cuda'
UCX_TLS=skua_shm,skua_cuda,skua_rocm UCX_SKUA_ROUTES=staged check "staging with 64 KiB pages" \
    with_large_pages transfer cuda rocm
UCX_TLS=skua_shm,skua_cuda check "ipc and relay with 64 KiB pages" with_large_pages transfer cuda cuda-pool

cache_is() { # SETTING WITH_BUILD_OPTION...
    UCX_LOG_LEVEL=diag with_build "${@:2}" ucx_info -p -u t >"$scratch/log" 2>&1
    grep -q skua_cuda "$scratch/log"
    [[ $(grep -q 'no allocation hooks' "$scratch/log" && echo off || echo on) == "$1" ]]
}
check "the memory-type cache stays on without a GPU" cache_is on
check "the memory-type cache stays on with live hooks" cache_is on --sim cuda
check "the memory-type cache goes off without hooks" cache_is off --sim rocm

# UCX's own cuda_copy loads once it finds NVML.
beside_stock() { # THE_FIRST_DOMAIN
    export UCX_TLS=sm,cuda_copy,skua_cuda LD_LIBRARY_PATH=$sim/nvml:$LD_LIBRARY_PATH
    with_build --sim cuda ucx_info -p -u t | grep -oE 'cuda_cpy|skua_cuda' >"$scratch/order"
    [[ $(head -n 1 "$scratch/order") == "$1" && $(sort -u "$scratch/order" | wc -l) == 2 ]]
    transfer cuda cuda-vmm
    UCX_PROTO_INFO=y with_build --sim cuda skua_perftest --local -t tag_bw -m cuda -s 4M -n 1 -w 0 >"$scratch/log" 2>&1
    grep -q 'skua_cuda,' "$scratch/log"
    if grep 'cuda_copy,' "$scratch/log"; then false; fi
}
check "after UCX's cuda_cpy, skua_cuda does the copies" beside_stock cuda_cpy
UCX_PLUGIN_PATH=$UCX_MODULE_DIR check "before UCX's cuda_cpy, skua_cuda does the copies" beside_stock skua_cuda

stock_perftest() {
    with_build --sim cuda ucx_perftest -p 14101 >/dev/null &
    until ss -Hltn 'sport = 14101' | grep -q .; do sleep 0.05; done
    with_build --sim cuda ucx_perftest 127.0.0.1 -p 14101 -t tag_bw -m cuda -s 65536 -n 20 -w 2
    wait $!
}
check_output "stock ucx_perftest runs on skua_cuda" '^Final: +20 ' stock_perftest
