#!/bin/bash
# Host facts, the route decision, and skua_info without a NIC.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"

RC_PARAMS=${RC_PARAMS:-seed=1 max_success=200} \
    check_gtest "parsers, settings and route decisions" with_build --sim cuda,rocm "$build/host_test"

export PYTHONPATH=$top/test/info PYTHONDONTWRITEBYTECODE=1
limit=120
# UCX's memory hooks take most of a short run's time, and these cases move no data.
check "model-written hosts" env UCX_MEM_EVENTS=n python3 -m unittest test_hosts
check "hostile files and snapshots" env UCX_MEM_EVENTS=n python3 -m unittest test_files
check "skua_info on this machine" with_build --sim cuda,rocm python3 -m unittest test_live.Commands test_live.UcxSide
check "the manual has each reason code and option" python3 -m unittest test_live.Manual
