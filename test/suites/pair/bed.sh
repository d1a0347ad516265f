#!/bin/bash
# Two joined machines.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
rsh=$top/contrib/vm/rsh

remote_status() {
    local status=0 output
    output=$("$rsh" -x node2 'hostname; printf "%s" "a  b"; exit 7') || status=$?
    [[ $status == 7 && $output == $'node2\na  b' ]]
}
check "rsh passes output and exit status" remote_status
check_output "a remote command ignores no signal" '^SigIgn:\s+0+$' "$rsh" node2 grep SigIgn /proc/self/status

between_machines() {
    "$rsh" node2 ibv_rc_pingpong -g 1 -n 10 -e &
    until ibv_rc_pingpong -g 1 -n 10 -e node2; do sleep 0.2; done
    wait $!
}
check_output "the machines reach each other over RDMA" '^10 iters' between_machines
