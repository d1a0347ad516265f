#!/bin/bash
# skua_rc under whole programs. long/vm/rc.sh has the full matrix.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
# shellcheck source=test/suites/rc.sh
source "$top/test/suites/rc.sh"

check "10 MiB of ROCm memory go by dma-buf" carried dmabuf 1 ten_mebibytes rocm
check "every test goes by dma-buf on CUDA" carried dmabuf 14 between cuda cuda -t all -s 5001,300001
check "every test goes by dma-buf from CUDA to ROCm" carried dmabuf 7 between cuda rocm -t all -s 300001
SKUA_SIM_NIC_DMABUF=0 SKUA_SIM_PEERMEM=1 check "every test goes by peer memory from ROCm to CUDA" \
    carried peermem 7 between rocm cuda -t all -s 300001
SKUA_SIM_NO_GDR=all check "a GPU without GDR stages to a rank without a GPU" \
    staged_for gpu-no-rdma 1 7 between cuda host -t all -s 300001
UCX_SKUA_ROUTES=dmabuf,peermem check_fails "without staging, the error names the cause" 'leaves out staged.*pool-memory' \
    between cuda-pool host -t ucp_put_bw -s 300001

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

# In a /sys of its own, with two sockets: GPU 0 and rxe1 on one, GPU 1 and rxe0 on the other.
# shellcheck disable=SC2016 # the inner shell expands it
sockets='cd "$(mktemp -d)"
    mkdir virtual system
    for folder in virtual system; do mount --bind /sys/devices/$folder $folder; done
    mount --rbind . /sys/devices
    for folder in /sys/bus/pci/devices /sys/class/infiniband; do mount -t tmpfs none $folder; done
    for nic in 0 1; do
        gpu=/sys/devices/pci0000:0$nic/switch/0000:a$((2 - nic)):00.0 card=/sys/devices/pci0000:0$nic/switch/0000:b$nic:00.0
        mkdir -p $gpu $card/infiniband/rxe$nic
        for file in $gpu/numa_node $card/numa_node $card/device $card/vendor; do echo $nic >$file; done
        mount --bind virtual/infiniband/rxe$nic $card/infiniband/rxe$nic
        ln -s $card/infiniband/rxe$nic /sys/class/infiniband
        ln -s $gpu $card /sys/bus/pci/devices
    done
    exec "$@"'
nearer_nic() { # GPU NIC
    count_packets carried dmabuf 2 lean with_build --sim cuda unshare --mount sh -ec "$sockets" sh \
        env UCX_TLS=skua_rc,skua_cuda skua_perftest --local -t tag_bw,ucp_put_bw -m cuda --device "$1,$1" \
        -s 1M -n 2 -w 0 --verify --json
    ((sent[$2] > 4 * sent[1 - $2]))
}
check "GPU 0 prefers the nearer NIC" nearer_nic 0 1
check "GPU 1 prefers the nearer NIC" nearer_nic 1 0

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
