#!/bin/bash
# Each kind of AMD memory over skua_rc, on AMD's real runtime.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../../lib.sh"
# shellcheck source=test/suites/kfd.bash
source "$top/test/suites/kfd.bash"
limit=300

UCX_SKUA_KERNEL_CONFIG=$(dmabuf_config)
export UCX_SKUA_KERNEL_CONFIG UCX_NET_DEVICES=rxe0:1 SKUA_SIM_ROCM_GPUS=1
if on_rocm 6.3; then
    every_kind skua_rc
    check "ROCm 6.3: VMM chunks on both sides go zero-copy" zero_copy rocm-vmm rocm-vmm 2200001
    ulimit -n 4096 # the stand-in keeps a file for each chunk
    check_gtest "ROCm 6.3: a transfer of very many VMM chunks" \
        with_build --sim kfd "$build/rocm_test" --gtest_filter='ManyNicChunks*'
fi

if on_rocm 7; then
    check "ROCm 7: pool memory and VMM chunks go zero-copy" zero_copy rocm-pool rocm-vmm 2200001
    check_gtest "ROCm 7: VMM chunks" with_build --sim kfd "$build/rocm_test" --gtest_filter='NicChunks*'
fi
