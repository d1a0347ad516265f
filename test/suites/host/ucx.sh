#!/bin/bash
# The way into UCX: the private ABI, the settings, and how configure finds UCX.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"

check_output "abi.h agrees with UCX's debug information" ' [0-9]{4} comparisons, 0 faults' make -sC "$build" check-abi

# One run for all of them; each line is an edit of abi.h, and what the check must then say.
while IFS='#' read -r edit complaint; do
    echo "$edit" >>"$scratch/edits"
    echo "$complaint" >>"$scratch/complaints"
done <<'END'
s/std::uint64_t max_alloc;/std::uint64_t max_alloc, novelty;/#DomainAttributes::novelty: UCX has no such member
s/double recv_overhead;/float recv_overhead;/#the type of Performance::recv_overhead
s/std::byte unused\[32\]/std::byte unused[24]/#the offset of Interface::config
s/std::byte tail\[64\]/std::byte tail[8]/#the size of Interface
/md_vfs_init/d#Component: abi.h lacks md_vfs_init
s/(\*mem_free)(Domain\*, uct_mem_h)/(*mem_free)(Domain*)/#the type of DomainOperations::mem_free
s/(\*close)(Domain\*)/(*close)(Component*)/#the type of DomainOperations::close
s/kInfo, kInfoLength/kInfoLength, kInfo/#the mask of ReachParameters::kInfo:
s/enum Field { kDevice, kInterface }/enum Field { kDevice, kInterface, kNovel }/#ConnectedParameters::kNovel is unchecked
s/kExport = 4/kExport = 2, kOther = 1/#PackParameters::kExport: abi.h has 2
s/^  put_short,/  put_short = 4,/#Operation::put_short: abi.h has 4
s/^struct Domain;/& struct Novel { int member; }; inline constexpr int kNew = 1;/#Novel is unchecked
#kNew is unchecked
#PackParameters::kOther is unchecked
s/^void ucm_event_enter();/void ucm_event_enter(int); void uct_novel();/#the signature of ucm_event_enter
#uct_novel is unchecked
END
finds_every_fault() {
    sed -f "$scratch/edits" "$top/src/base/ucx/abi.h" >"$scratch/abi.h"
    if make -sC "$build" check-abi ABI_HEADER="$scratch/abi.h" >"$scratch/faults"; then return 1; fi
    while read -r complaint; do
        grep -F "$complaint" "$scratch/faults" || { echo "missed: $complaint"; return 1; }
    done <"$scratch/complaints"
}
check "the ABI check finds wrong and unchecked declarations" finds_every_fault

settings() { with_build --sim cuda,rocm ucx_info -f | grep '^UCX_SKUA'; }
listed_once() {
    settings | cut -d= -f1 | sort >"$scratch/names"
    if uniq -d "$scratch/names" | grep .; then return 1; fi
    for name in ROUTES KERNEL_CONFIG STAGE_BYTES STATS; do grep -x "UCX_SKUA_$name" "$scratch/names"; done
}
check "ucx_info -f lists each setting once" listed_once

transfer() { env UCX_TLS=skua_shm "$@" skua_perftest --local -t tag_lat -n 1 -w 0 --verify; }
none_is_unused() {
    local defaults
    mapfile -t defaults < <(settings)
    transfer "${defaults[@]}" 2>&1 | tee "$scratch/log"
    ! grep -E 'UCX +(WARN|ERROR)' "$scratch/log"
}
check "each listed setting can be given without a warning" none_is_unused
check_output "a misspelt setting is reported" 'unused environment variable.*UCX_SKUA_ROUTE\b' transfer UCX_SKUA_ROUTE=staged
bad_values() {
    printf 'UCX_SKUA_STATS = true\r\nUCX_SKUA_STAGE_BYTES=4G\r\n' >"$scratch/ucx.conf"
    UCX_CONFIG_DIR=$scratch UCX_SKUA_ROUTES=dma-buf,staged with_build --sim cuda \
        skua_perftest --local -t tag_bw -m cuda -s 1M -n 1 -w 0 --verify 2>&1 | tee "$scratch/log"
    for line in 'STATS=true .*y or n' 'STAGE_BYTES=4G .*64K to 2G' 'ROUTES=dma-buf,staged .*dmabuf, peermem, staged'; do
        (($(grep -c "WARN.*UCX_SKUA_$line" "$scratch/log") == 2)) # once in each process
    done
}
check "bad values are logged with the accepted ones, and GPU buffers still move" bad_values

configure() {
    mkdir -p "$scratch/build"
    (cd "$scratch/build" && "$top/configure" --config-cache --no-create --disable-tests --disable-tools "$@")
}
check_output "configure finds UCX by pkg-config" "built for UCX $(pkg-config --modversion ucx) " configure
unknown_ucx() {
    mkdir -p "$scratch/ucx"/{lib,include/uct/api}
    touch "$scratch/ucx/lib/libucp.so"
    echo '#define UCT_VERNO_STRING "1.17.0"' >"$scratch/ucx/include/uct/api/version.h"
    configure --with-ucx=../ucx
}
check_fails "configure refuses a UCX whose ABI is unknown" 'found UCX 1.17.0.*1.18 to 1.22' unknown_ucx
check_fails "configure refuses a folder without the vendor's headers" 'with-cuda: no .cuda.h not found' \
    configure --with-cuda="$scratch"
