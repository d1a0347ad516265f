#!/bin/bash
# Real MPI jobs on one host, started by skua_run, on the simulated GPUs.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
# shellcheck source=test/mpi/jobs.sh
source "$top/test/mpi/jobs.sh"

for mpi in openmpi mpich; do
    use_mpi $mpi || continue
    check "$mpi: a CUDA, a ROCm and a GPU-less rank" mixed_job "${portable_steps[@]}"
    check "$mpi: four kinds of CUDA memory" cuda_job send fence lock bcast
    check_output "$mpi: host messages stay with UCX" '^bcast verified:( [a-z]+=0)+$' simulated -n 2 "$program" host send bcast
    [[ $mpi != mpich ]] || check "mpich: a GPU buffer goes to an allocated window" cuda_job allocated-window
    check_output "$mpi: mpi4py" 'driver verified' python_job
done
if use_mpi mpich; then
    check "mpich with its shared memory: allocated windows need no progress" \
        host_windows --mpich-shm 2 passive-allocated
fi
use_mpi openmpi || exit 0

check "openmpi: passive targets in allocated windows need no progress" host_windows -- 2 passive-allocated
check "openmpi: passive targets in created windows need no progress" host_windows -- 2 passive-created
check "openmpi: atomics on two windows of one's own end" host_windows -- 1 two-windows
check "openmpi: mpi4py's mutex is released" host_windows -- 2 mutex
gpu_origins() { run_options=(--ucx-windows) && cuda_job allocated-window; }
check "openmpi with --ucx-windows: a GPU buffer goes to an allocated window" gpu_origins

check "openmpi with its CUDA support: collectives that copy and reduce" \
    with_cuda_support cuda_job send-to-self allgather scatter-gather alltoall allreduce
check "openmpi with its CUDA support: an all-reduce across vendors" with_cuda_support mixed_job allreduce

through_ucc() {
    OMPI_MCA_coll_ucc_enable=1 OMPI_MCA_coll_ucc_priority=100 UCC_COLL_TRACE=info \
        with_build --sim rocm skua_run "$mpiexec" -n 2 "$program" rocm,host allreduce-through-host |
        expect_steps '' allreduce-through-host
}
check_output "openmpi: UCC's all-reduce runs beside skua" 'Allreduce.*TL_UCP' through_ucc

# With MPI_THREAD_MULTIPLE, Open MPI can hang in MPI_Win_free over TCP, also without skua.
over_tcp() { MPI4PY_RC_THREAD_LEVEL=serialized UCX_TLS=tcp,self,skua_cuda python_job; }
check_fails "the mpi4py test notices when skua carries nothing" 'skua carried 0 bytes' over_tcp

# The agent stands in for ssh, which passes no environment on.
remote_rank() {
    # Open MPI starts no daemon where there is only loopback.
    ip link add veth0 type veth peer name veth1
    ip address add 192.0.2.1/24 dev veth0
    ip link set veth0 up
    ip link set veth1 up
    cat >"$scratch/agent" <<END
#!/bin/sh
shift
exec env -i HOME="$HOME" PATH="$PATH" sh -c "\$*"
END
    chmod +x "$scratch/agent"
    UCX_SKUA_STATS=y skua_run "$mpiexec" --prtemca plm_ssh_agent "$scratch/agent" --host elsewhere -n 1 \
        --stdin none -x LANG=C env >"$scratch/remote"
    grep -x 'UCX_SKUA_STATS=y' "$scratch/remote"
    grep -E '^(UCX_MODULE_DIR|LD_PRELOAD)=.*skua' "$scratch/remote"
    grep -x 'UCX_SKUA_RUN=y' "$scratch/remote"
    grep -x 'OMPI_MCA_pml=ucx' "$scratch/remote"
}
check "openmpi: a remote rank gets the settings, beside the user's -x" remote_rank
