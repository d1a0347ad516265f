#!/bin/bash
# The dma-bufs of AMD's real runtime, on Soft-RoCE.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
# shellcheck source=test/suites/kfd.bash
source "$top/test/suites/kfd.bash"

UCX_SKUA_KERNEL_CONFIG=$(dmabuf_config)
export UCX_SKUA_KERNEL_CONFIG UCX_NET_DEVICES=rxe0:1 SKUA_SIM_ROCM_GPUS=1
if on_rocm 6.3; then
    tests=tag_bw,ucp_get check "hipMalloc and VMM memory go zero-copy" by_route dmabuf skua_rc rocm rocm-vmm 300001
    tests=ucp_put_bw UCX_LOG_LEVEL=error check "a target of several VMM chunks is staged" \
        by_route staged skua_rc rocm-pinned rocm-vmm 300001
fi
