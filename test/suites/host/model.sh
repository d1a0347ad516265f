#!/bin/bash
# Random jobs on skua_shm and the simulated GPUs, held against a model. long/model.sh plays more of them.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
# shellcheck source=test/suites/model.bash
source "$top/test/suites/model.bash"
limit=180

# The sanitizers' suite finds the GoogleTest programs by such lines.
check_gtest "every route and kind of memory" model SKUA_MODEL_ROUTES=ipc,relay,staged,host
SKUA_MODEL_ROUNDS=20 each_route_on_shm
