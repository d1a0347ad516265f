#!/bin/bash
# The transfer engine and skua_shm, on the simulated GPUs.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"

check_gtest "the engine" "$build/transfer_test" --gtest_filter='Engine.*'
check_gtest "the registry, the choice of paths and the formats" "$build/transfer_test" --gtest_filter='-Engine.*'
limit=240 check_gtest "the wire's contract" with_build --sim cuda,rocm "$build/wire_test" --gtest_filter='-Huge*:Lanes*:FlushErrors.*Nic*:OnRocr*'
UCX_MODULES=^cuda check_gtest "frees under a peer's copies, without UCX's CUDA hooks" with_build --sim cuda "$build/wire_test" \
    --gtest_filter='Freeing*/cuda*'
UCX_MEM_CUDA_HOOK_MODE=none check_gtest "an address that changes its vendor unseen" with_build --sim cuda,rocm "$build/wire_test" \
    --gtest_filter='Freeing.AnotherVendors*'
check_gtest "UCX's hooks come first" with_build --sim cuda "$build/wire_test" --gtest_filter='Freeing.AMappingBelowUcp*'
on_route() { # ROUTE
    UCX_SKUA_ROUTES=$1,staged limit=240 check_gtest "transfers and faults by $1" with_build --sim cuda,rocm "$build/wire_test" \
        --gtest_filter='Transport.*:Target.*/gpu:Peers.KilledDuring*/best:Peers.An*/best:Drivers.*_copies'
}
on_route relay
on_route staged

# Each side sees only its own vendor's driver, or none.
pairing() { # MEMORY PEER_MEMORY
    local sim=()
    [[ $1 == host ]] || sim=(--sim "$1")
    UCX_TLS=skua_shm,skua_cuda,skua_rocm with_build "${sim[@]}" skua_perftest --local -m "$1" --peer-mem "$2" \
        --peer-env "LD_LIBRARY_PATH=$build/stage/sim/$2:$LD_LIBRARY_PATH" -t tag_lat,tag_bw,ucp_am_bw,ucp_put_bw,ucp_get \
        -s 1,4097,70001,1100003 --offset 3 -n 3 -w 0 --verify --json --timeout 30 >"$scratch/rows"
    (($(grep -c '"verified":true' "$scratch/rows") == 20))
}
for here in cuda rocm host; do
    for there in cuda rocm host; do check "$here to $there" pairing $here $there; done
done

transfer() { with_build --sim cuda skua_perftest --local -n 3 -w 0 --verify --json --timeout 30 "$@"; }
chosen() { UCX_TLS=skua_shm,skua_cuda transfer "$@"; }

least_pool() { UCX_SKUA_ROUTES=$1 UCX_SKUA_RELAY_BYTES=1M UCX_SKUA_STAGE_BYTES=64K chosen -t all -m cuda -s 300001; }
check "the least host pool carries every test" least_pool staged
check "the least relay pool carries every test" least_pool relay,staged
check "sleeping workers carry every test" chosen -t all -m cuda -s 8,3000001 -E sleep

summary() { UCX_SKUA_STATS=y UCX_SKUA_ROUTES=ipc chosen -t ucp_put_bw -m cuda -s 1000; }
check_output "the summary counts by route" 'skua bytes: dmabuf=0 peermem=0 staged=0 host=[0-9]+ ipc=3000 relay=0$' summary

no_staging() { UCX_SKUA_ROUTES=dmabuf chosen -t "$1" -m cuda -s 1M; }
for test in tag_bw ucp_put_bw ucp_get; do
    check_fails "$test without the staged route names the cause" 'leaves out staged' no_staging $test
done

# One message: the route of a second depends on how long the simulated GPU took.
check_output "merely loaded, it takes the GPU traffic" '"staged":0,"host":0,"ipc":1048576' transfer -t tag_bw -m cuda -s 1M -n 1
host_traffic() {
    transfer -t all -m host -s 8,1M >"$scratch/rows"
    (($(grep -c '"staged":0,"host":0,"ipc":0,"relay":0}' "$scratch/rows") == 14))
}
check "merely loaded, it takes no host traffic" host_traffic
beside_sm() { UCX_TLS=sm,skua_shm,skua_cuda transfer -t tag_bw -m cuda -s 1M -n 1; }
check_output "chosen beside sm, it takes the GPU traffic" '"ipc":1048576' beside_sm

# UCX's own cuda_cpy loads once it finds NVML, and has UCP register a buffer's first VMM chunk only.
after_cuda_cpy() {
    UCX_SKUA_ROUTES=relay UCX_TLS=skua_shm,cuda_copy,skua_cuda LD_LIBRARY_PATH=$build/stage/sim/nvml:$LD_LIBRARY_PATH \
        transfer -t tag_bw,ucp_put_bw,ucp_get -m cuda-vmm -s 5M >"$scratch/rows"
    (($(grep -c '"verified":true.*"relay":15728640' "$scratch/rows") == 3))
}
check "beside UCX's cuda_cpy, a buffer may span VMM chunks" after_cuda_cpy

# shellcheck disable=SC2016 # the inner shell expands it
in_container() {
    UCX_TLS=skua_shm,skua_cuda unshare --mount bash -ec 'mount -t tmpfs -o size=64m none /dev/shm; "$@"; test -z "$(ls -A /dev/shm)"' - \
        "$build/confine" "$top/contrib/with-build" --sim cuda skua_perftest --local -t all -m cuda -s 8,5M -n 3 -w 0 --verify
}
check "it needs no /dev/shm and none of the calls that containers deny" in_container
