#!/bin/bash
# Many random jobs on skua_rc, held against a model.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../../lib.sh"
# shellcheck source=test/suites/model.bash
source "$top/test/suites/model.bash"
limit=1800
export SKUA_MODEL_JOBS=${SKUA_MODEL_JOBS:-4}

check_gtest "dma-buf and staged" model_on_rc SKUA_MODEL_ROUTES=dmabuf,staged
check_gtest "staged" model_on_rc SKUA_MODEL_SEED=1001 UCX_SKUA_ROUTES=staged SKUA_MODEL_ROUTES=staged
check_gtest "peer memory" model_on_rc SKUA_MODEL_SEED=2001 SKUA_SIM_NIC_DMABUF=0 SKUA_SIM_PEERMEM=1 \
    SKUA_MODEL_ROUTES=peermem
