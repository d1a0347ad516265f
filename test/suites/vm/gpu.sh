#!/bin/bash
# UCX's own InfiniBand transports, with the dma-bufs of skua's memory domains.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"

printf '%s\n' '# Linux/x86 Kernel Configuration' CONFIG_PCI_P2PDMA=y CONFIG_DMABUF_MOVE_NOTIFY=y >"$scratch/config"
# Short queues, because the emulator takes long to fill UCX's usual ones.
export UCX_NET_DEVICES=rxe0:1 UCX_IB_GID_INDEX=1 UCX_RNDV_THRESH=64K UCX_IB_RX_QUEUE_LEN=256 UCX_IB_RX_BUFS_GROW=256 UCX_IB_TX_BUFS_GROW=256

# The simulated NIC can reach GPU memory by dma-buf alone, so "zero-copy" means that.
transfer() { # PROTOCOL_PATTERN
    UCX_TLS=rc,skua_rocm UCX_LOG_LEVEL=diag UCX_PROTO_INFO=y with_build --sim rocm \
        skua_perftest --local -t ucp_am_bw -m rocm -s 300001 --offset 3 -n 2 -w 0 --verify >"$scratch/log" 2>&1 || :
    grep -v ibv_query_port_speed "$scratch/log"
    grep -q '^ucp_am_bw  *300001 B' "$scratch/log"
    grep -A8 'from rocm' "$scratch/log" | grep -qE "$1"
    if grep -E 'ERROR|failed to register' "$scratch/log"; then false; fi
}
UCX_SKUA_KERNEL_CONFIG=$scratch/config check "ROCm goes zero-copy over rc_verbs" \
    transfer 'zero-copy read from remote'
check_output "ROCm is copied where the kernel rules dma-buf out" 'get no dma-buf: .*CONFIG_PCI_P2PDMA' \
    transfer 'frag host|copy-in copy-out'

export UCX_SKUA_KERNEL_CONFIG=$scratch/config SKUA_TEST_WIRES=rc SKUA_REQUIRE_GPU=cuda,rocm
UCX_MEM_CUDA_HOOK_MODE=none check_gtest "no stale key without hooks" \
    with_build --sim cuda,rocm "$build/gpu_test" --gtest_filter='Ucp.AReusedAddress*'
