#!/bin/bash
# What takes skua_shm too long for every run, on the simulated GPUs.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
limit=1200

wire_test() { with_build --sim cuda,rocm "$build/wire_test" --gtest_filter="$1"; }

SKUA_SOAK=1000000 check_gtest "a million messages" wire_test '*Soak*'
if (($(awk '/^MemAvailable:/ { print $2 }' /proc/meminfo) > 10 << 20)); then
    check_gtest "a message of more than 4 GiB" wire_test 'Huge*'
else
    skip "a message of more than 4 GiB" "it needs 10 GiB of free memory"
fi
