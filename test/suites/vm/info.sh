#!/bin/bash
# skua_info's trials, on simulated GPUs and Soft-RoCE.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
# shellcheck source=test/info/trials.sh
source "$top/test/info/trials.sh"

check "trial registrations, by dma-buf and by unlisted peer memory" \
    reports 'a1:00.0 rxe0:1 dmabuf registered' 'a2:00.0 rxe0:1 peermem registered' 'gpu-no-dmabuf' -- \
    cuda SKUA_SIM_CUDA_GPUS=2 SKUA_SIM_NO_DMABUF=1 SKUA_SIM_PEERMEM=1 skua_info --require zero-copy
check "the probe verifies dma-buf and measures staging" \
    reports 'rxe0:1 dmabuf verified' 'Staged [0-9.]+ GB/s' -- cuda skua_info --probe --require zero-copy
check_fails "the probe names an ACS fault" 'path-fault.*RDMA write ended with status' \
    cuda SKUA_SIM_ACS=1 skua_info --probe --require zero-copy
