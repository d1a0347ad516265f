#!/bin/bash
# Host facts, the route decision, and skua_info without a NIC.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"

RC_PARAMS=${RC_PARAMS:-seed=1 max_success=200} \
    check_gtest "parsers and route decisions" with_build --sim cuda,rocm "$build/host_test"

export PYTHONPATH=$top/test/info PYTHONDONTWRITEBYTECODE=1
limit=120
# UCX's memory hooks take most of a short run's time, and these cases move no data.
check "model-written hosts" env UCX_MEM_EVENTS=n python3 -m unittest test_hosts
check "hostile files and snapshots" env UCX_MEM_EVENTS=n python3 -m unittest test_files
check "skua_info on this machine" with_build --sim cuda,rocm python3 -m unittest test_live.Commands test_live.UcxSide
check "the manual has each reason code and option" python3 -m unittest test_live.Manual

fuzz_kernel_config() {
    local flags
    read -ra flags < <(sed -n 's/^UCX_CPPFLAGS = //p' "$build/Makefile")
    printf '#include "%s"\n' "$top"/{test/fuzz/kernel_config,src/base/host/{text,kernel_parsers}}.cc >"$scratch/all.cc"
    clang++ -std=c++20 -O1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all "-I$top/src" "${flags[@]}" \
        "$scratch/all.cc" -o "$scratch/fuzz" -lfmt -lz
    mkdir "$scratch/corpus"
    cd "$scratch/corpus"
    python3 -c 'import tree; print(tree.config(move_notify=False), end="")' >plain
    gzip <plain >gzip
    iconv -t UTF-16 plain >utf-16
    echo '0000000000000000 T pci_p2pdma_distance_many' >symbols
    ../fuzz -seed=1 -max_total_time="${SKUA_FUZZ_SECONDS:-3}" .
}
if command -v clang++ >/dev/null; then
    limit=$((120 + ${SKUA_FUZZ_SECONDS:-3})) check_output "fuzzing the kernel's files" '^Done [0-9]+ runs' fuzz_kernel_config
else
    skip "fuzzing the kernel's files" "needs clang++"
fi
