#!/bin/bash
# The Soft-RoCE machine and the verbs interposer.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"

check_gtest "interposer" with_build --sim cuda,rocm "$build/test_sim" --gtest_filter='Verbs.*'

across_the_cable() {
    ibv_rc_pingpong -d rxe0 -g 1 -n 10 -e &
    until ibv_rc_pingpong -d rxe1 -g 1 -n 10 -e 127.0.0.1; do sleep 0.2; done
    wait $!
}
check_output "the two devices reach each other" '^10 iters' across_the_cable
check_fails "a verbs call fails by environment" "Couldn't allocate PD" \
    env SKUA_SIM_FAIL=ibv_alloc_pd ibv_rc_pingpong -d rxe0

check_output "stock verbs transports reach simulated GPU memory" '^ucp_put_bw +256 KiB' \
    with_build --sim cuda env UCX_TLS=rc_verbs,ud_verbs,skua_cuda UCX_NET_DEVICES=rxe0:1 \
    skua_perftest --local -t ucp_put_bw -m cuda -s 256K -n 2 -w 0 --verify
