#!/bin/bash
# skua_rc between two machines, one with an NVIDIA GPU and one with an AMD GPU.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
# shellcheck source=test/suites/rc.bash
source "$top/test/suites/rc.bash"

# The second machine finds no kernel config that allows dma-buf, so it stages.
two_machines() {
    "$top/contrib/vm/rsh" node2 SKUA_BUILD="$build" SKUA_DEPS="$SKUA_DEPS" "$top/contrib/with-build" --sim rocm --vm \
        env UCX_TLS=skua_rc,skua_rocm UCX_SKUA_STAGE_BYTES=1M skua_perftest -m rocm >&2 &
    UCX_TLS=skua_rc,skua_cuda lean with_build --sim cuda \
        skua_perftest node2 -t all -m cuda -s 300001 --offset 3 -n 2 -w 0 --verify --json
    wait $!
}
check "every test, with one side staging" staged_for p2pdma-off 1 dmabuf+staged 7 two_machines
