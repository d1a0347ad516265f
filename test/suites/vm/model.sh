#!/bin/bash
# Random jobs on skua_rc, held against a model. long/vm/model.sh plays more of them.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
# shellcheck source=test/suites/model.bash
source "$top/test/suites/model.bash"
limit=400

SKUA_MODEL_ROUNDS=6 check_gtest "zero-copy and staged" model_on_rc SKUA_MODEL_ROUTES=dmabuf,staged
