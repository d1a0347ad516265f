#!/bin/bash
# Every source of the libraries and programs, through the ARM cross compiler. Nothing is linked or run.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"

cross_compile() {
    "$top/test/variant" aarch64 objects
    readelf -h "$build/variants/aarch64/together/libuct_skuarc_la.o"
}
limit=1800 check_output "the sources compile for aarch64" 'Machine: +AArch64' cross_compile
