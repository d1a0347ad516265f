#!/bin/bash
# skua_rc under the older UCX releases, each in a boot of the Soft-RoCE machine, and a build from the oldest headers.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
unset UCX_MEM_BISTRO_GRACE_DURATION # older UCX warns of it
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

# Most of a build from the oldest headers is borrowed from the main one.
from_oldest_headers() {
    local variant=$build/variants/ucx-1.18
    "$top/test/variant" ucx-1.18 all check-abi ABI_LIBDIR="$SKUA_DEPS/ucx-1.22/lib"
    verified skua_shm cuda rocm bare "LD_LIBRARY_PATH=$SKUA_DEPS/ucx-1.22/lib:$build/stage/sim/cuda:$build/stage/sim/rocm" \
        UCX_TLS=skua_shm,skua_cuda,skua_rocm "$variant/stage/bin"/skua_{run,perftest}
}
check_output "a build from the headers of 1.18 serves 1.22" ' 0 faults' from_oldest_headers
