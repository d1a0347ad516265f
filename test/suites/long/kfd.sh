#!/bin/bash
# Each release of ROCm that is installed (contrib/deps rocm RELEASE), on each model of GPU.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
# shellcheck source=test/suites/kfd.bash
source "$top/test/suites/kfd.bash"

for release in 6.3 6.4 7; do
    on_rocm $release || continue
    for model in small-bar w7900 mi300x mi300x-cpx mi300a; do SKUA_SIM_AMD_GPU=$model unit_tests $model '-Hooks*:*NicChunks*'; done
    every_kind skua_shm
    for route in ipc relay staged; do behaviour $route 'Transport.*:Target.*:Peers.*:Threads.*:NoRoute.*'; done
    SKUA_SIM_AMD_GPU=mi300a every_kind tcp
done
