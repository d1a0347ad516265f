#!/bin/bash
# contrib/verify-hardware, on Soft-RoCE and a simulated GPU.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../../lib.sh"

report() { with_build --sim cuda "$top/contrib/verify-hardware" -q -o "$scratch/$1.tar.gz" "${@:2}"; }
by_dmabuf='verified +skua_rc +cuda to cuda +dmabuf.* GPU 0, rxe0:1, dmabuf first'

limit=900
# Stock UCX cannot move simulated GPU memory, so only the row of host memory is whole.
two_hosts() {
    report two -r "$top/contrib/vm/rsh" 192.0.2.2
    tar -xzOf "$scratch/two.tar.gz" skua-report/comparison.txt | grep -E '^rxe0:1 +host( +[0-9][-0-9.e+]*){9}$'
}
check_output "two hosts" "$by_dmabuf" two_hosts
check_output "one host" "$by_dmabuf" report one
