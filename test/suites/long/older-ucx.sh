#!/bin/bash
# skua_rc under the older UCX releases. Each case boots the Soft-RoCE machine, since its build must come first.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
# shellcheck source=test/suites/transfers.bash
source "$top/test/suites/transfers.bash"

over_soft_roce() { # VERSION
    "$top/test/variant" "ucx-$1"
    verified skua_rc cuda rocm env SKUA_BUILD="$build/variants/ucx-$1" "$top/contrib/with-build" --sim cuda,rocm --vm \
        env -u UCX_MODULE_DIR UCX_TLS=skua_rc,skua_cuda,skua_rocm skua_run skua_perftest
}

limit=1800
for version in 1.18 1.19 1.20; do
    check_output "UCX $version: dma-buf to staged" '"dmabuf":[1-9]' over_soft_roce $version
done
