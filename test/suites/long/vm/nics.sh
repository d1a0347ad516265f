#!/bin/bash
# skua_rc's whole behaviour on the profile of each NIC.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../../lib.sh"
# shellcheck source=test/suites/rc.bash
source "$top/test/suites/rc.bash"
limit=900

for nic in "${nic_profiles[@]}"; do
    export SKUA_SIM_NIC=$nic
    check_gtest "$nic: operations, routes and faults" rc_tests 'Operations.*:Routes.*:Faults.*:Nics.Incast*'
    check_gtest "$nic: sites" rc_tests 'Sites.*'
    check_gtest "$nic: a lost rail" rc_tests 'Rails.*'
    export UCX_SKUA_RC_RELAXED_ORDERING=on
    UCX_SKUA_RC_TIMEOUT=2s check_gtest "$nic: the wire's contract" wire_tests 'Transport.*:Peers.BothSides*:NoRoute.*'
    check "$nic: every test" carried any 21 between cuda rocm -t all -s 1,4097,300001
    unset UCX_SKUA_RC_RELAXED_ORDERING
done

# Left out: the tests that count on the first GPU's needing no flush.
check_gtest "Data Direct: operations, routes and a lost rail" with_data_direct "$build/rc_test" \
    --gtest_filter='Operations.*:Routes.*:Rails.*-*NeedsAFlush*:*RelaxedOrderingCosts*'
UCX_TLS=skua_rc,skua_cuda SKUA_SIM_FAIL=ibv_reg_dmabuf_mr check "Data Direct: through UCP" carried dmabuf 3 \
    lean with_data_direct skua_perftest --local -t tag_bw,ucp_put_bw,ucp_get -m cuda -s 300001 -n 2 -w 0 --verify --json
