#!/bin/bash
# An MPI job across two machines, over skua_rc.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
# shellcheck source=test/mpi/jobs.sh
source "$top/test/mpi/jobs.sh"

! use_mpi openmpi || check "openmpi: zero-copy" zero_copy send fence lock bcast allreduce-through-host
