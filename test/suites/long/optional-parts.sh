#!/bin/bash
# Builds without each optional part.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
# shellcheck source=test/suites/transfers.bash
source "$top/test/suites/transfers.bash"

# The header is on this machine all the same, so look at what the compiler read.
without() { # PART PLUGIN HEADER MEMORY
    local variant=$build/variants/without-$1
    "$top/test/variant" "without-$1"
    if grep -rl --include='*.Po' --include='*.d' "$3" "$variant"; then return 1; fi
    [[ -e $build/stage/lib/skua/libuct_skua$2.so.0 && ! -e $variant/stage/lib/skua/libuct_skua$2.so.0 ]]
    verified skua_shm "$4" "$4" bare "UCX_TLS=skua_shm,skua_$4" "$variant/stage/bin"/skua_{run,perftest}
    bare "$variant/stage/bin"/skua_{run,info}
}
limit=1800
check "--without-cuda" without cuda cuda /cuda.h rocm
check "--without-rocm" without rocm rocm /hsa/ cuda
check "--without-verbs" without verbs rc /infiniband/ cuda
