#!/bin/bash
# The GoogleTest programs and verified transfers, under ASan with UBSan and under TSan.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
# shellcheck source=test/suites/transfers.bash
source "$top/test/suites/transfers.bash"

export SKUA_SLOWNESS=5 TSAN_OPTIONS="halt_on_error=1 suppressions=$top/test/tsan.supp" UBSAN_OPTIONS=print_stacktrace=1

for sanitizer in asan tsan; do
    variant=$build/variants/$sanitizer
    limit=3600 check "$sanitizer: it builds" "$top/test/variant" $sanitizer all check
    limit=900
    # UCX's madvise hook takes a lock as a thread ends, when TSan has forgotten the thread, and TSan crashes.
    [[ $sanitizer != tsan ]] || export UCX_MEM_MMAP_HOOK_MODE=none

    # Each suite knows how to start its own programs. A variant has no stand-in for /dev/kfd.
    while read -r file; do
        check_output "$sanitizer: the GoogleTest programs of ${file#"$top/test/suites/"}" '^passed ' \
            env -u SKUA_SUITE_READY -u SKUA_ONLY SKUA_VM_OPTIONS='-t 4000' \
            SKUA_BUILD="$variant" SKUA_GTEST_ONLY=1 bash "$file"
    done < <(grep -lE '^[^#]*check_gtest "' --exclude=kfd.sh "$top"/test/suites/{host,vm}/*.sh)

    run=(env SKUA_BUILD="$variant" "$top/contrib/with-build" --sim 'cuda,rocm')
    for wire in skua_shm sm; do
        for pair in cuda:rocm rocm:cuda host:host; do
            check "$sanitizer: $wire, ${pair/:/ to }" verified $wire "${pair%:*}" "${pair#*:}" \
                "${run[@]}" env UCX_TLS=$wire,skua_cuda,skua_rocm skua_perftest
        done
    done
    check "$sanitizer: skua_rc, dma-buf to staged" verified skua_rc cuda rocm \
        "${run[@]}" --vm env UCX_TLS=skua_rc,skua_cuda,skua_rocm skua_perftest
    check_output "$sanitizer: skua_info --probe" '^Staged +[0-9]' "${run[@]}" skua_info --probe
done
