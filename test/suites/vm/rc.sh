#!/bin/bash
# skua_rc under whole programs. long/vm/rc.sh has further routes, memories and faults.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
# shellcheck source=test/suites/rc.bash
source "$top/test/suites/rc.bash"

limit=400 check_gtest "operations, routes and faults" rc_tests 'Operations.*:Routes.*:Faults.*'
limit=400 check_gtest "the limits of real NICs" rc_tests 'Nics.*'
limit=400 check_gtest "sites as they are" rc_tests 'Sites.*'
limit=400 check_gtest "a lost rail" rc_tests 'Rails.*'
for nic in "${nic_profiles[@]}"; do
    SKUA_SIM_NIC=$nic UCX_SKUA_RC_RELAXED_ORDERING=on check_gtest "on the profile $nic" \
        rc_tests 'Operations.ZeroCopy*:Operations.Direct*:Operations.AnEndpoint*:Faults.AccessBeyond*'
done
check_gtest "Data Direct" with_data_direct "$build/rc_test" --gtest_filter='DataDirect.*'
UCX_NET_DEVICES=rxe0:1 SKUA_SIM_CUDA_GPUS=1 SKUA_SIM_ROCM_GPUS=0 SKUA_SIM_FAIL=ibv_reg_dmabuf_mr \
    check_output "the probe goes by Data Direct too" 'rxe0:1 +dmabuf +verified' with_data_direct skua_info --probe
SKUA_SIM_NIC=irdma check_gtest "a lost rail, with no packet numbers" rc_tests 'Rails.AWriteThatHadLanded*'
UCX_SKUA_RC_TIMEOUT=$((2 * ${SKUA_SLOWNESS:-1}))s limit=400 check_gtest "the wire's contract" \
    wire_tests 'Transport.*:FailedPut.*:FlushErrors.*:Peers.KilledDuringTransfers/staged:Peers.BothSides*/best:NoRoute.*'
UCX_MEM_CUDA_HOOK_MODE=none check_gtest "no stale key without hooks" reused_addresses

check "10 MiB of ROCm memory go by dma-buf" carried dmabuf 1 ten_mebibytes rocm
check "10 MiB of CUDA memory go by dma-buf" carried dmabuf 1 ten_mebibytes cuda
check "10 MiB go from CUDA to ROCm by dma-buf" carried dmabuf 1 ten_mebibytes cuda,rocm --peer-mem rocm
SKUA_SIM_NIC_DMABUF=0 SKUA_SIM_PEERMEM=1 check "10 MiB go by peer memory" carried peermem 1 ten_mebibytes rocm
for here in cuda rocm host; do
    for there in cuda rocm host; do
        check "$here to $there" carried any 21 between $here $there -t all -s 1,4097,300001
    done
done
check "every test goes by dma-buf on ROCm" carried dmabuf 14 between rocm rocm -t all -s 5001,300001
check "every test goes by dma-buf on CUDA" carried dmabuf 7 between cuda cuda -t all -s 300001
check "every test goes by dma-buf from CUDA to ROCm" carried dmabuf 7 between cuda rocm -t all -s 300001
SKUA_SIM_NIC_DMABUF=0 SKUA_SIM_PEERMEM=1 check "every test goes by peer memory from ROCm to CUDA" \
    carried peermem 7 between rocm cuda -t all -s 300001
SKUA_SIM_NO_GDR=all check "a GPU without GDR stages to a rank without a GPU" \
    staged_for gpu-no-rdma 1 staged 7 between cuda host -t all -s 300001

listed() {
    UCX_MODULES=^ib,rdmacm with_build --sim cuda,rocm ucx_info -d | tee "$scratch/devices"
    for name in skua_rc skua_shm skua_cuda skua_rocm; do grep -q "Transport: $name$" "$scratch/devices"; done
    grep -A1 'Transport: skua_rc' "$scratch/devices" | grep -q 'Device: rxe1:1'
    if grep -E 'ERROR|failed to open' "$scratch/devices"; then false; fi
}
check "stock ucx_info lists the transports" listed
UCX_TLS=skua_rc check_output "stock ucx_perftest runs on UCP" '^Final: +20 ' stock_perftest -t tag_bw -s 100000 -n 20 -w 2
check_output "stock ucx_perftest runs on UCT" '^Final: +20 ' stock_perftest -t am_lat -x skua_rc -d rxe0:1 -n 20 -w 2

both_nics() {
    count_packets carried dmabuf 1 between cuda cuda -t tag_bw -s 2M
    ((3 * sent[0] > sent[1] && 3 * sent[1] > sent[0]))
}
check "a large transfer uses both NICs" both_nics

check "a GPU prefers the nearer NIC" nearer_nic 0 1

# Without stock verbs and shared memory, which would serve these buffers as well.
merely_loaded() { # MEMORY
    UCX_TLS=^ib,sm,skua_shm UCX_NET_DEVICES=rxe0:1,lo lean with_build --sim cuda \
        skua_perftest --local -t tag_bw,ucp_put_bw -m "$1" -s 1M -n 2 -w 0 --verify --json
}
check "merely loaded, it takes GPU traffic" carried dmabuf 2 merely_loaded cuda
no_host_traffic() { [[ $(merely_loaded host | tee /dev/stderr | grep -c '"dmabuf":0,"peermem":0,"staged":0,"host":0') == 2 ]]; }
check "merely loaded, it leaves host traffic alone" no_host_traffic

# Root may lock any amount, until it gives that up.
with_little_memlock() { (ulimit -l 64 && setpriv --bounding-set -ipc_lock "$@"); }
UCX_TLS=skua_rc check_fails "a memlock limit of 64 KiB is named" 'memlock-low\] Fix: ' \
    with_little_memlock skua_perftest --local -t tag_bw -n 2
