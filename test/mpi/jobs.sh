# shellcheck shell=bash
# What the MPI suites share. They source it after lib.sh.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_mpi_yield_when_idle=1
export PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe PRTE_MCA_hwloc_default_binding_policy=none
unset UCX_MODULE_DIR # skua_run has to supply it

# These algorithms copy nothing within a rank, which an MPI without GPU support could not do.
export OMPI_MCA_coll_tuned_use_dynamic_rules=1 OMPI_MCA_coll_tuned_allgather_algorithm=4
export MPIR_CVAR_ALLGATHER_INTRA_ALGORITHM=ring MPIR_CVAR_GATHER_VSMALL_MSG_SIZE=0
# shellcheck disable=SC2034 # the suites use it
portable_steps=(send fence lock bcast allgather-in-place scatter-gather-in-place
    alltoallv-to-others allreduce-through-host)

# Sets $mpiexec and $program, or reports the MPI's cases as skipped.
use_mpi() { # NAME
    mpiexec=$SKUA_DEPS/$1/bin/mpiexec program=${build:?}/mpi-check-$1
    [[ -x $mpiexec && -x $program ]] && return
    skip "$1" "not installed, or its test program is not built; contrib/check does both"
    return 1
}

# Reads a job's output. Each step must have verified, with at least one of its largest messages on each
# of ROUTES, where "gpu" is all but host together. A reduction travels in host memory, which is not skua's.
expect_steps() { # ROUTES STEP...
    local output='' line step route routes
    while IFS= read -r line; do
        echo "$line" >&2
        output+=$line$'\n'
    done
    for step in "${@:2}"; do
        [[ $output == *"$step verified:"* ]]
        routes=$1
        [[ $step != allreduce* ]] || routes=
        for route in ${routes//,/ }; do
            [[ $output =~ (^|$'\n')"$step verified:"[^$'\n']*" $route="([0-9]+) ]]
            ((BASH_REMATCH[2] >= 300007))
        done
    done
}

# A CUDA, a ROCm and a GPU-less rank, each with only its own driver.
mixed_job() { # STEP...
    local sim=$build/stage/sim rank=("$program" "cuda,rocm,host" "$@")
    skua_run "$mpiexec" -n 1 env "LD_LIBRARY_PATH=$sim/cuda:$LD_LIBRARY_PATH" "${rank[@]}" \
        : -n 1 env "LD_LIBRARY_PATH=$sim/rocm:$LD_LIBRARY_PATH" "${rank[@]}" \
        : -n 1 "${rank[@]}" | expect_steps gpu "$@"
}

run_options=()
simulated() { with_build --sim cuda env -u UCX_MODULE_DIR skua_run "${run_options[@]}" "$mpiexec" "$@"; }
cuda_job() { simulated -n 4 "$program" cuda,cuda-vmm,cuda-pool,cuda-managed "$@" | expect_steps gpu "$@"; }
python_job() { simulated -n 2 "${mpiexec%/*}/python" "${top:?}/test/mpi/exchange.py" driver; }

host_windows() { # SKUA_RUN_OPTION RANKS CASE
    skua_run "$1" "$mpiexec" -n "$2" "${mpiexec%/*}/python" "$top/test/mpi/windows.py" "$3" "${scratch:?}/$3-$BASHPID"
}

with_cuda_support() {
    unset OMPI_MCA_coll_tuned_use_dynamic_rules
    OMPI_MCA_opal_cuda_support=1 "$@"
}

# A ROCm rank on the first machine and a CUDA rank on the second. skua_shm does not reach from one to the
# other, and never counts bytes as dma-buf.
two_machines() { # ROUTES STEP...
    local launch=(--prtemca plm_ssh_agent "$top/contrib/vm/rsh" --map-by node --host "node1,node2")
    [[ $mpiexec == */openmpi/bin/* ]] ||
        launch=(-launcher rsh -launcher-exec "$top/contrib/vm/rsh" -hosts "node1,node2")
    with_build --sim cuda,rocm env -u UCX_MODULE_DIR \
        skua_run "$mpiexec" "${launch[@]}" -n 2 "$program" rocm,cuda "${@:2}" | expect_steps "$@"
}

# Only the first machine has the kernel config, and only its ROCm rank needs one.
zero_copy() { # STEP...
    UCX_SKUA_ROUTES=dmabuf UCX_SKUA_KERNEL_CONFIG=$(dmabuf_config) two_machines dmabuf "$@"
}
