#!/bin/bash
# Many random jobs on skua_shm, held against a model.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
# shellcheck source=test/suites/model.bash
source "$top/test/suites/model.bash"
limit=3600
export SKUA_MODEL_JOBS=${SKUA_MODEL_JOBS:-40} SKUA_MODEL_ROUNDS=${SKUA_MODEL_ROUNDS:-60}

check_gtest "every route and kind of memory" model SKUA_MODEL_ROUTES=ipc,relay,staged,host
check_gtest "without UCX's CUDA hooks" model SKUA_MODEL_SEED=7001 UCX_MODULES=^cuda
# Nothing can hold up a free then: see the exceptions in docs/faults.md.
check_gtest "with hooks forbidden" model SKUA_MODEL_SEED=5001 UCX_MEM_CUDA_HOOK_MODE=none \
    SKUA_MODEL_FAULTS=sleep,close,abort,stale-key,wild,unmap,driver,death
each_route_on_shm
