#!/bin/bash
# The same source under older UCX releases, and each build under a UCX that it was not made for.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
# shellcheck source=test/suites/transfers.bash
source "$top/test/suites/transfers.bash"

launched() { # STAGE
    verified skua_shm cuda rocm bare "$1"/bin/skua_{run,perftest}
}

linked() { # STAGE UCX
    cc "$top/examples/explain_route.c" -I"$top/src/api" -I"$2/include" -L"$1/lib" -L"$2/lib" -lskua -lucp -lucs \
        "-Wl,-rpath,$1/lib:$2/lib" -o "$scratch/example"
    bare "$scratch/example" rocm
}

# The program must do its work as if skua were not there.
refused() { # SETTING PROGRAM_STAGE UCX
    bare "$1" "$2/bin/skua_perftest" --local --peer-env "${1%%=*}" -t tag_lat -n 1 -w 0 --verify 2>&1 | tee "$scratch/log"
    [[ $(grep -cE 'UCX +(WARN|ERROR)' "$scratch/log") == 1 ]]
    grep 'this build is for UCX .*, but the process runs UCX' "$scratch/log"
    bare "$1" "$3/bin/ucx_info" -d -f >"$scratch/log"
    grep -q 'Transport: self' "$scratch/log"
    ! grep -E 'Component: skua|UCX_SKUA' "$scratch/log"
}

for version in 1.18 1.19 1.20; do
    stage=$build/variants/ucx-$version/stage ucx=$SKUA_DEPS/ucx-$version
    limit=1800 check_output "UCX $version: it builds, and abi.h agrees" ' 0 faults' \
        "$top/test/variant" "ucx-$version" all check-abi
    check "UCX $version: skua_run moves verified data" launched "$stage"
    check_output "UCX $version: linking libskua" 'route: staged' linked "$stage" "$ucx"
    check "UCX $version: it refuses the main build" refused LD_PRELOAD="$build/stage/lib/libskua.so.0" "$stage" "$ucx"
    check "UCX $version: the main UCX refuses this build" \
        refused UCX_MODULE_DIR="$stage/lib/skua" "$build/stage" "$SKUA_DEPS/ucx-1.22"
done
