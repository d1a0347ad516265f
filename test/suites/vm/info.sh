#!/bin/bash
# skua_info's trials, on simulated GPUs and Soft-RoCE.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"

printf 'CONFIG_%s=y\n' PCI_P2PDMA DMABUF_MOVE_NOTIFY >"$scratch/config"
export UCX_SKUA_KERNEL_CONFIG=$scratch/config UCX_NET_DEVICES=rxe0:1 SKUA_SIM_CUDA_GPUS=1 SKUA_SIM_ROCM_GPUS=1
limit=120

# Every pattern must match the report, read as one line.
reports() { # PATTERN... -- COMMAND...
    local patterns=() pattern text
    while [[ $1 != -- ]]; do patterns+=("$1"); shift; done
    text=$("${@:2}" | tee /dev/stderr | tr -s ' \n' ' ')
    for pattern in "${patterns[@]}"; do [[ $text =~ $pattern ]] || { echo "no match: $pattern"; return 1; }; done
}
cuda() { with_build --sim cuda env "$@"; }

# Gives the simulated AMD GPU a counter of spilled memory, in a /sys of its own.
amd_with_counter() {
    local folder=/sys/bus/pci/devices/0000:c1:00.0
    # shellcheck disable=SC2016 # the inner shell expands it
    SKUA_TEST_SPILL_COUNTER=$folder/mem_info_gtt_used unshare --mount sh -ec \
        'mount -t tmpfs none "${1%/*}"; mkdir "$1"; echo 0 >"$SKUA_TEST_SPILL_COUNTER"; shift; exec "$@"' \
        sh "$folder" "$top/contrib/with-build" --sim rocm env "$@"
}

check "trial registrations, by dma-buf and by unlisted peer memory" \
    reports 'a1:00.0 rxe0:1 dmabuf registered' 'a2:00.0 rxe0:1 peermem registered' 'gpu-no-dmabuf' -- \
    cuda SKUA_SIM_CUDA_GPUS=2 SKUA_SIM_NO_DMABUF=1 SKUA_SIM_PEERMEM=1 skua_info --require zero-copy
check "this kernel rules out AMD's dma-buf" reports 'rxe0:1 staged inferred' 'p2pdma-off' 'peer-memory-missing' -- \
    with_build --sim rocm env -u UCX_SKUA_KERNEL_CONFIG skua_info
check "the probe verifies dma-buf and measures staging" \
    reports 'rxe0:1 dmabuf verified' 'Staged [0-9.]+ GB/s' -- cuda skua_info --probe --require zero-copy
check "the probe verifies staging where the NIC imports no dma-buf" \
    reports 'rxe0:1 staged verified' 'nic-no-dmabuf' -- cuda SKUA_SIM_NIC_DMABUF=0 skua_info --probe
check "the probe sees that an AMD buffer stays in VRAM" \
    reports 'rxe0:1 dmabuf verified' 'unset UCX_NET_DEVICES $' -- amd_with_counter skua_info --probe
check "the probe sees that an AMD buffer leaves VRAM" reports 'rxe0:1 none' 'buffer-left-vram' -- \
    amd_with_counter LD_PRELOAD="$build/.libs/libspill.so:$LD_PRELOAD" skua_info --probe
check_fails "the probe names an ACS fault" 'path-fault.*RDMA write ended with status' \
    cuda SKUA_SIM_ACS=1 skua_info --probe --require zero-copy
check_output "the probe names lost writes" 'path-fault.*bytes were wrong after an RDMA write' \
    cuda SKUA_SIM_DROP_WRITES=1 skua_info --probe
check_output "a crash in an export is a finding" 'trial-died.*exporting GPU memory crashed' \
    cuda SKUA_SIM_FAIL=cuMemGetHandleForAddressRange=crash skua_info
