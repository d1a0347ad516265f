# shellcheck shell=bash
# What the MPI suites share. They source it after lib.sh.
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_mpi_yield_when_idle=1
export PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe PRTE_MCA_hwloc_default_binding_policy=none
unset UCX_MODULE_DIR # skua_run has to supply it

# These algorithms copy nothing within a rank, which an MPI without GPU support could not do.
export OMPI_MCA_coll_tuned_use_dynamic_rules=1 OMPI_MCA_coll_tuned_allgather_algorithm=4
export MPIR_CVAR_ALLGATHER_INTRA_ALGORITHM=ring MPIR_CVAR_GATHER_VSMALL_MSG_SIZE=0
# shellcheck disable=SC2034 # the suites use it
portable_steps=(send fence lock allocated-window bcast allgather-in-place scatter-gather-in-place
    alltoallv-to-others allreduce-through-host)

# Sets $mpiexec and $program, or reports the MPI's cases as skipped.
use_mpi() { # NAME
    mpiexec=$SKUA_DEPS/$1/bin/mpiexec program=${build:?}/mpi-check-$1
    [[ -x $mpiexec && -x $program ]] && return
    skip "$1" "not installed, or its test program is not built; contrib/check does both"
    return 1
}

# Reads a job's output. Each step must have verified, with at least one of its largest messages on ROUTE;
# a reduction travels in host memory.
expect_steps() { # ROUTE STEP...
    local output step route
    output=$(tee /dev/stderr)
    for step in "${@:2}"; do
        route=$1
        [[ $step != allreduce* ]] || route=host
        [[ $output =~ (^|$'\n')"$step verified:"[^$'\n']*" $route="([0-9]+) ]]
        ((BASH_REMATCH[2] >= 300007))
    done
}
