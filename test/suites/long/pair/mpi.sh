#!/bin/bash
# Each MPI and each kind of step across two machines, over skua_rc.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../../lib.sh"
# shellcheck source=test/mpi/jobs.sh
source "$top/test/mpi/jobs.sh"

# On a link as slow as this one claims to be, UCP would copy what Open MPI's blocking sends give it.
export UCX_RNDV_THRESH=64K

without_rdma() { UCX_NET_DEVICES=eth0 two_machines '' "$@"; }

limit=400
for mpi in mpich openmpi; do
    use_mpi $mpi || continue
    check "$mpi: zero-copy" zero_copy "${portable_steps[@]}"
    check "$mpi: one side stages" two_machines dmabuf,staged "${portable_steps[@]}"
    check_output "$mpi: TCP reaches a peer that skua's wires do not" '^bcast verified: dmabuf=0 peermem=0 staged=0' \
        without_rdma send bcast
done
use_mpi openmpi || exit 0
check "openmpi with its CUDA support: an all-reduce across vendors" with_cuda_support zero_copy allreduce
