#!/bin/bash
# skua_rc's further routes and memories, and its faults on the default time limits.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../../lib.sh"
# shellcheck source=test/suites/rc.bash
source "$top/test/suites/rc.bash"
limit=900

UCX_SKUA_KERNEL_CONFIG='' check "10 MiB are staged where the kernel rules dma-buf out" \
    staged_for p2pdma-off 2 staged 1 ten_mebibytes rocm
check "every test goes by dma-buf on VMM memory" carried dmabuf 7 between cuda-vmm cuda-vmm -t all -s 3000001
check "only the first side stages" \
    staged_for managed-memory 1 dmabuf+staged 7 between cuda-managed rocm -t all -s 300001
check "only the second side stages" \
    staged_for pool-memory 1 dmabuf+staged 7 between rocm cuda-pool -t all -s 300001
SKUA_SIM_NIC_DMABUF=0 check "a NIC without dma-bufs stages at both sides" \
    staged_for nic-no-dmabuf 2 staged 7 between cuda rocm -t all -s 300001
SKUA_SIM_BAR_BYTES=64K check "a full BAR stages" staged_for bar-full 2 any 7 between cuda rocm -t all -s 600001
SKUA_SIM_FAIL=ibv_reg_dmabuf_mr:3+=14 check "a refused registration stages" \
    staged_for registration-refused 2 staged 7 between cuda rocm -t all -s 300001
check "sleeping workers carry every test" carried any 14 between cuda cuda-pool -t all -s 8,300001 -E sleep -e
UCX_SKUA_RC_RELAXED_ORDERING=off check "strict ordering" carried dmabuf 7 between cuda rocm -t all -s 300001
for test in tag_bw ucp_put_bw ucp_get; do
    UCX_SKUA_ROUTES=dmabuf,peermem check_fails "$test without staging names the cause" \
        'leaves out staged.*pool-memory' between cuda cuda-pool -t $test -s 300001
done
check "the other GPU prefers the other NIC" nearer_nic 1 0
check_gtest "no stale key with hooks" reused_addresses

check_gtest "dying peers" wire_tests 'Peers.*'
SKUA_SOAK=5000 check_gtest "a soak, and threads" wire_tests 'Scale.ASoak*:Threads.*'
UCX_SKUA_ROUTES=staged check_gtest "each call of a GPU's driver fails in turn" wire_tests 'Drivers.*'
SKUA_THOROUGH=1 check_gtest "each verbs call fails in turn" \
    with_build --sim cuda,rocm "$build/rc_test" --gtest_filter='Faults.EachVerbsCall*'

# They are all in one process.
with_many_descriptors() { ulimit -n 16384 && "$@"; }
SKUA_INCAST=256 check_gtest "incast from 256 workers" with_many_descriptors rc_tests 'Nics.Incast*'

check "a short message takes fewer instructions than on rc_verbs" "$top/bench/count-instructions"
