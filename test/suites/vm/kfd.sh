#!/bin/bash
# The dma-bufs of AMD's real runtime, on Soft-RoCE.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
# shellcheck source=test/suites/kfd.bash
source "$top/test/suites/kfd.bash"

UCX_SKUA_KERNEL_CONFIG=$(dmabuf_config)
export UCX_SKUA_KERNEL_CONFIG UCX_NET_DEVICES=rxe0:1 SKUA_SIM_ROCM_GPUS=1
if on_rocm 6.3; then
    check "hipMalloc memory and VMM chunks go zero-copy" zero_copy rocm rocm-vmm 2200001
    limit=400 check_gtest "VMM chunks" with_build --sim kfd "$build/rocm_test" --gtest_filter='NicChunks*'
fi
