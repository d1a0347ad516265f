#!/bin/bash
# Which traffic UCP gives to skua_rc, beside stock verbs that can register the simulated GPU's memory.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
# shellcheck source=test/suites/lanes.bash
source "$top/test/suites/lanes.bash"

UCX_SKUA_KERNEL_CONFIG=$(dmabuf_config)
# Short queues, because the emulator takes long to fill the usual ones.
export UCX_SKUA_KERNEL_CONFIG UCX_NET_DEVICES=rxe0:1 UCX_IB_GID_INDEX=1 UCX_WARN_UNUSED_ENV_VARS=n \
    UCX_IB_RX_QUEUE_LEN=256 UCX_IB_RX_BUFS_GROW=256 UCX_IB_TX_BUFS_GROW=256 \
    UCX_SKUA_STAGE_BYTES=1M UCX_SKUA_RC_RECEIVE_BUFFERS=64

# As between two hosts.
apart() { UCX_TLS=^sm,cuda_ipc,skua_shm,cuda_copy UCX_WARN_INVALID_CONFIG=n "$@"; }
gpu_on() { # LANE WAY
    choices "$2" -t tag_bw,ucp_put_bw,ucp_get -m cuda
    gpu_transfers_take "$1" 3
}

UCX_NUM_PPN=1 apart check "1 rank, loaded: GPU memory goes by skua_rc alone" gpu_on skua_rc/rxe0:1 loaded
UCX_NUM_PPN=64 apart check "64 ranks, skua_run: GPU memory goes by skua_rc alone" gpu_on skua_rc/rxe0:1 skua_run
UCX_NUM_PPN=8 check "8 ranks, within a host: by skua_shm alone" gpu_on skua_shm/memory loaded

host_on_verbs() {
    host_as_stock exactly skua_run -t tag_bw,ucp_put_bw,ucp_get
    grep rc_verbs "$scratch/choices"
}
UCX_NUM_PPN=2 apart check "2 ranks: skua_run leaves host traffic to stock verbs" host_on_verbs

full_bar() {
    SKUA_SIM_BAR_BYTES=64K with_build --sim cuda env -u UCX_MODULE_DIR skua_run \
        skua_perftest --local -t ucp_put_bw -m cuda -s 300001 -n 2 -w 0 --verify --json
}
apart check_output "under skua_run stock verbs cannot refuse a GPU buffer" '"staged":600002' full_bar
echo UCX_IB_GPU_DIRECT_RDMA=try >"$scratch/ucx.conf"
UCX_CONFIG_DIR=$scratch apart check_fails "unless ucx.conf gives it to them" 'ucp_mem_map' full_bar

UCX_ATOMIC_MODE=cpu SKUA_WIRE=skua_rc check_gtest "atomics beside stock verbs" \
    with_build --sim cuda "$build/wire_test" --gtest_filter='Lanes.*ThoseOnHostMemoryDoNot'
