#!/bin/bash
# libskua's answers about a NIC.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"

check_gtest "the C interface" with_build --sim cuda,rocm env -u UCX_MODULE_DIR "$build/api_test" --gtest_filter='Nic.*'
