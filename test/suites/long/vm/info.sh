#!/bin/bash
# Further outcomes of skua_info's trials.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../../lib.sh"
# shellcheck source=test/info/trials.sh
source "$top/test/info/trials.sh"

# Gives the simulated AMD GPU a counter of spilled memory, in a /sys of its own.
amd_with_counter() {
    local folder=/sys/bus/pci/devices/0000:c1:00.0
    # shellcheck disable=SC2016 # the inner shell expands it
    SKUA_TEST_SPILL_COUNTER=$folder/mem_info_gtt_used unshare --mount sh -ec \
        'mount -t tmpfs none "${1%/*}"; mkdir "$1"; echo 0 >"$SKUA_TEST_SPILL_COUNTER"; shift; exec "$@"' \
        sh "$folder" "$top/contrib/with-build" --sim rocm env "$@"
}

check "this kernel rules out AMD's dma-buf" reports 'rxe0:1 staged inferred' 'p2pdma-off' 'peer-memory-missing' -- \
    with_build --sim rocm env -u UCX_SKUA_KERNEL_CONFIG skua_info
check "the probe verifies staging where the NIC imports no dma-buf" \
    reports 'rxe0:1 staged verified' 'nic-no-dmabuf' -- cuda SKUA_SIM_NIC_DMABUF=0 skua_info --probe
# Findings of the kind "unknown" come last, and there must be none. The simulated driver shares no memory between
# processes, which would leave the trial of ipc undecided.
stays_in_vram() {
    reports 'rxe0:1 dmabuf verified' 'unset UCX_NET_DEVICES ' 'leaves out relay fix: unset UCX_SKUA_ROUTES $' -- \
        amd_with_counter UCX_SKUA_ROUTES=dmabuf,peermem,staged skua_info --probe 2>"$scratch/report" ||
        { cat "$scratch/report"; false; }
    ! grep -i vram "$scratch/report"
}
check "the probe sees that an AMD buffer stays in VRAM" stays_in_vram
check "the header shows peer memory that a trial has used" reports 'peer memory yes \(a trial\)' -- \
    cuda SKUA_SIM_NO_DMABUF=all SKUA_SIM_PEERMEM=1 skua_info --probe
full_bar() {
    reports 'rxe0:1 staged' 'bar-full' -- cuda SKUA_SIM_BAR_BYTES=1M skua_info 2>"$scratch/report"
    ! grep peermem "$scratch/report"
}
check "a full BAR brings no advice on peer memory" full_bar
check_output "the probe names lost writes" 'path-fault.*bytes were wrong after an RDMA write' \
    cuda SKUA_SIM_DROP_WRITES=1 skua_info --probe
check_output "a crash in an export is a finding" 'trial-died.*exporting GPU memory crashed' \
    cuda SKUA_SIM_FAIL=cuMemGetHandleForAddressRange=crash skua_info
check "the probe sees that an AMD buffer leaves VRAM" reports 'rxe0:1 none' 'buffer-left-vram' -- \
    amd_with_counter LD_PRELOAD="$build/.libs/libspill.so:$LD_PRELOAD" skua_info --probe
