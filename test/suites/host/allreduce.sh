#!/bin/bash
# All-reduces between a simulated CUDA rank and a rank on AMD's real runtime. conda-forge's UCC has no ROCm
# components, so it moves GPU buffers but reduces only host memory.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
# shellcheck source=test/mpi/jobs.sh
source "$top/test/mpi/jobs.sh"
# shellcheck source=test/suites/kfd.bash
source "$top/test/suites/kfd.bash"
limit=120
# Open MPI would patch over the mmap that stands in for the kernel driver.
export OMPI_MCA_memory=^patcher
use_mpi openmpi || exit 0
on_rocm 6.3 || exit 0

across_vendors() { # STEP...
    with_build --sim cuda,kfd env -u UCX_MODULE_DIR skua_run "$mpiexec" -n 2 "$program" cuda,rocm "$@" |
        expect_steps gpu "$@"
}

by_ucc() { OMPI_MCA_coll_ucc_enable=1 OMPI_MCA_coll_ucc_priority=100 UCC_TLS=ucp UCC_COLL_TRACE=info across_vendors "$@"; }
check_output "from GPU to GPU round a ring, and by UCC" 'Allreduce.*TL_UCP' by_ucc ring-allreduce allreduce-through-host
check "by Open MPI's CUDA support" with_cuda_support across_vendors allreduce

gpu_buffers_by_ucc() { # MEMORY...
    UCC_TLS=ucp with_build --sim cuda,kfd env -u UCX_MODULE_DIR skua_run "$mpiexec" -n $# "$build/ucc-allreduce" "$@"
}
check_output "UCC's collectives move both vendors' buffers by skua" '^verified' gpu_buffers_by_ucc cuda rocm
check_output "so they do on VMM memory, in three ranks" '^verified' gpu_buffers_by_ucc rocm-vmm cuda-vmm rocm
