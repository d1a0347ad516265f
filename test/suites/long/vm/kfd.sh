#!/bin/bash
# Each kind of AMD memory over skua_rc, on AMD's real runtime.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../../lib.sh"
# shellcheck source=test/suites/kfd.bash
source "$top/test/suites/kfd.bash"
limit=300

UCX_SKUA_KERNEL_CONFIG=$(dmabuf_config)
export UCX_SKUA_KERNEL_CONFIG UCX_NET_DEVICES=rxe0:1 SKUA_SIM_ROCM_GPUS=1
if on_rocm 6.3; then expected='staging instead of zero-copy' every_kind skua_rc; fi
