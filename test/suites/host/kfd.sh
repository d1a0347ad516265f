#!/bin/bash
# skua_rocm on AMD's real ROCr and HIP. long/kfd runs every wire on every release.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
# shellcheck source=test/suites/kfd.bash
source "$top/test/suites/kfd.bash"

# UCX's ROCm hooks see no VMM memory, so for that memory a library of their name is as good as they.
with_ucx_hooks() {
    cc -shared -x c /dev/null -L"$(make_variable ucx_libdir)" -Wl,--no-as-needed -lucs -lucm -o "$scratch/libucm_rocm.so.0"
    LD_PRELOAD=$scratch/libucm_rocm.so.0 "$@"
}

# Another release's libamdhip64.so comes first on the library path, in a folder without an HSA runtime.
beside_another_hip() {
    mkdir -p "$scratch/other"
    cc -shared -x c /dev/null -o "$scratch/other/libamdhip64.so"
    # shellcheck disable=SC2016 # the inner shell expands it
    with_build --sim kfd sh -c 'LD_LIBRARY_PATH=$0:$LD_LIBRARY_PATH exec "$@"' "$scratch/other" \
        skua_perftest --local -m rocm -t tag_bw -s 4097 -n 2 -w 0 --verify --json | jq -e .verified
}

common_cases() {
    unit_tests "memory, and manners in a process" '-Hooks*:*NicChunks*'
    with_ucx_hooks unit_tests "UCX's hooks" 'Hooks*'
    for route in ipc relay; do
        UCX_SKUA_ROUTES=$route check "ROCm $SKUA_SIM_ROCM: by $route" by_route $route skua_shm rocm-vmm rocm 70001,2200001
    done
    check_output "ROCm $SKUA_SIM_ROCM: skua_info names the release" "ROCm $SKUA_SIM_ROCM" with_build --sim kfd skua_info
}

if on_rocm 6.3; then
    common_cases
    every_kind skua_shm
    check_output "ROCm 6.3: skua_info verifies ipc" 'every other pair( +ipc\*){3}' with_build --sim kfd skua_info --probe
    check "ROCm 6.3: VMM memory over tcp, with UCX's hooks" with_ucx_hooks transfer tcp rocm-vmm rocm-vmm
    check "ROCm 6.3: skua_perftest takes the HIP that belongs to its HSA runtime" beside_another_hip
    check_output "ROCm 6.3: the benchmark of host messages" '^two threads: typed [0-9.]+ ns, untyped [0-9.]+ ns' \
        with_build --sim kfd "$build/skua_host_cost" rocm 1
    SKUA_SIM_NO_DMABUF=all unit_tests "IPC handles, where amdgpu exports no dma-buf" '*SharesPlainMemory'
    SKUA_REQUIRE_GPU=rocm check_gtest "ROCm 6.3: the runtime's contract" \
        with_build --sim kfd "$build/gpu_test" --gtest_filter='Contract.*/rocm:Ucp.*/rocm:Domain.*/rocm'
    sims=cuda,kfd expected="another vendor's" check "ROCm 6.3: CUDA to ROCm" by_route staged skua_shm cuda rocm-vmm
    sims=cuda,kfd check "ROCm 6.3: ROCm to CUDA" transfer tcp rocm cuda-vmm
fi

if on_rocm 7; then
    common_cases
    every_kind tcp
    check "ROCm 7: pool memory of several chunks" transfer skua_shm rocm-pool rocm-vmm 34000001
    check "ROCm 7: pool memory over tcp, with UCX's hooks" with_ucx_hooks transfer tcp rocm-pool rocm-pool
    check_gtest "ROCm 7: frees under a peer's copies" with_build --sim kfd "$build/wire_test" --gtest_filter='*Freeing*/rocm*'
    for route in ipc relay; do behaviour $route 'Transport.*:Target.*/gpu:Peers.KilledDuring*/best'; done
    for model in w7900 mi300x-cpx mi300a; do
        SKUA_SIM_AMD_GPU=$model unit_tests $model '*.Model*:*AnotherGpu*:*EachKind*:*Locked*'
    done
fi
