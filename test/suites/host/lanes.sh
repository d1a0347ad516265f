#!/bin/bash
# Which traffic UCP gives to skua_shm, beside stock shared memory and stock cuda_ipc on the simulated GPU.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
# shellcheck source=test/suites/lanes.bash
source "$top/test/suites/lanes.bash"

gpu_on() { # LANE WAY FLAG...
    choices "$2" -t tag_bw,ucp_put_bw,ucp_get -m cuda "${@:3}"
    gpu_transfers_take "$1" 3
}
host_and_gpu() { # WAY FLAG...
    local memories
    for memories in "host --peer-mem cuda" "cuda --peer-mem host"; do
        # shellcheck disable=SC2086 # it holds three words
        choices "$1" -t ucp_put_bw,ucp_get -m $memories "${@:2}"
        (($(grep -c '"staged":600002,' "$scratch/rows") == 2))
    done
}

check "stock UCX alone takes cuda_ipc" gpu_on cuda_ipc/cuda stock
for ranks in 1 2 8 64; do
    export UCX_NUM_PPN=$ranks
    for way in loaded skua_run; do
        check "$ranks ranks, $way: GPU memory goes by skua_shm alone" gpu_on skua_shm/memory $way
    done
    UCX_SKUA_ROUTES=staged check "$ranks ranks: a wire that only stages leaves it to cuda_ipc alone" \
        gpu_on cuda_ipc/cuda loaded
done

for ranks in 1 64; do
    export UCX_NUM_PPN=$ranks
    check "$ranks ranks: tagged host messages are stock's, size for size" host_as_stock exactly skua_run -t tag_lat,tag_bw
    check "$ranks ranks: host puts and gets are stock's" host_as_stock roughly loaded -t all
    UCX_TLS=skua_shm,skua_cuda,cuda_ipc check "$ranks ranks: named beside cuda_ipc, skua_shm goes alone" \
        gpu_on skua_shm/memory loaded
    UCX_SKUA_ROUTES=staged check "$ranks ranks: it stages the memory that cuda_ipc cannot share" \
        gpu_on skua_shm/memory loaded -m cuda-managed
done
check "puts and gets between host and GPU memory reach skua" host_and_gpu skua_run
unset UCX_NUM_PPN

check "in peer-failure mode host traffic is stock's" host_as_stock exactly loaded -t all -e
UCX_TLS=^cma check "without cma host traffic is stock's" host_as_stock exactly loaded -t all
UCX_TLS=^sm check "without shared memory host traffic is stock's" host_as_stock exactly loaded -t all

small_messages() {
    choices loaded -t tag_lat,tag_bw -m cuda -s 8
    (($(grep -cE '^tagged .* from cuda.*: 1\.\.inf .*rendezvous zero-copy read .* skua_shm/memory$' "$scratch/choices") >= 2))
}
check "non-blocking GPU messages of any size go by rendezvous" small_messages

check_gtest "contexts" with_build --sim cuda "$build/wire_test" --gtest_filter='Lanes*'
