#!/bin/bash
# skua_rc under the older UCX releases. Each case boots the Soft-RoCE machine.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
# shellcheck source=test/suites/transfers.bash
source "$top/test/suites/transfers.bash"

over_soft_roce() { # VERSION
    verified skua_rc cuda rocm with_build --sim cuda,rocm --vm env -u UCX_MODULE_DIR UCX_TLS=skua_rc,skua_cuda,skua_rocm \
        LD_LIBRARY_PATH="$SKUA_DEPS/ucx-$1/lib:$build/stage/sim/cuda:$build/stage/sim/rocm:$build/stage/sim" \
        skua_run skua_perftest
}

limit=1800
for version in 1.18 1.19 1.20; do
    check_output "UCX $version: dma-buf to staged" '"dmabuf":[1-9]' over_soft_roce $version
done
