#!/bin/bash
# The one build under each older UCX.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
unset UCX_MEM_BISTRO_GRACE_DURATION # older UCX warns of it
# shellcheck source=test/suites/transfers.bash
source "$top/test/suites/transfers.bash"

under() { # UCX COMMAND...
    bare "LD_LIBRARY_PATH=$1/lib:$build/stage/sim/cuda:$build/stage/sim/rocm" "${@:2}"
}

launched() { # UCX
    verified skua_shm cuda rocm under "$1" UCX_TLS=skua_shm,skua_cuda,skua_rocm "$build/stage/bin"/skua_{run,perftest}
}

leaves_host_traffic() { # UCX
    under "$1" "$build/stage/bin"/skua_{run,perftest} --local -t tag_bw,ucp_put_bw -s 300001 -n 2 -w 0 --json |
        grep -c '"staged":0,"host":0,' | grep -x 2
}

# With LD_PRELOAD unset, the peer has no skua.
with_stock_peer() { # UCX
    under "$1" "$build/stage/bin"/skua_{run,perftest} --local -t tag_lat -m rocm --peer-mem host --peer-env LD_PRELOAD \
        -s 1M -n 2 -w 0 --verify
}

linked() { # UCX
    cc "$top/examples/explain_route.c" -I"$top/src/api" -I"$1/include" -L"$build/stage/lib" -L"$1/lib" -lskua -lucp -lucs \
        "-Wl,-rpath,$build/stage/lib:$1/lib" -o "$scratch/example"
    under "$1" "$scratch/example" rocm
}

# conda-forge has no 1.21. A build of it, with debug information, may be put beside the others.
for version in 1.18 1.19 1.20 1.21; do
    ucx=$SKUA_DEPS/ucx-$version
    if [[ $version == 1.21 && ! -d $ucx ]]; then
        skip "UCX $version" "it is not installed in $ucx"
        continue
    fi
    check_output "UCX $version: abi.h and the public headers agree with it" ' 0 faults' \
        make -sC "$build" check-abi ABI_LIBDIR="$ucx/lib"
    check "UCX $version: skua_run moves verified data" launched "$ucx"
    check "UCX $version: host traffic stays with it" leaves_host_traffic "$ucx"
    check "UCX $version: ROCm messages to and from a peer without skua" with_stock_peer "$ucx"
    check_output "UCX $version: linking libskua" 'route: staged' linked "$ucx"
done
