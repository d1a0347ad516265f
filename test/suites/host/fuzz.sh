#!/bin/bash
# Every program of test/fuzz, from a fixed seed. $SKUA_FUZZ_SECONDS runs each for longer, from a random one.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"

# A function seed_NAME writes the inputs that NAME starts from.
seed_formats() {
    printf '\2\1\0\0%032d\1\0\0\0%08d' 0 0 >write-request
    printf '\2\2\1\0%032d\1\0\0\0%08d' 0 0 >read-request
    printf '\2\3\0\0%012d' 0 >reply
    printf '\2\4\0\3%04d%s' 0 cause >error-notice
    printf '\2\5\0\0%036d\1\4' 0 >atomic
    printf '\2\6\0\0%020d' 0 >map
    printf '\2\7\1\0%0156d' 0 >mapping
}

seed_kernel_config() {
    PYTHONPATH=$top/test/info python3 -Bc 'import tree; print(tree.config(move_notify=False), end="")' >plain
    gzip --keep plain
    echo '0000000000000000 T pci_p2pdma_distance_many' >symbols
}

fuzz() { # NAME
    local options=(-len_control=0 -timeout=20 -use_value_profile=1 -artifact_prefix="$build/fuzz/$1-")
    [[ ! -e $top/test/fuzz/$1.dict ]] || options+=(-dict="$top/test/fuzz/$1.dict")
    [[ -n ${SKUA_FUZZ_SECONDS-} ]] || options+=(-seed=1)
    [[ $1 != formats ]] || options+=(-max_len=512)
    make -C "$build" --silent "fuzz/$1"
    mkdir "$scratch/$1"
    cd "$scratch/$1"
    "seed_$1"
    "$build/fuzz/$1" -max_total_time="${SKUA_FUZZ_SECONDS:-4}" "${options[@]}" .
}

limit=$((300 + ${SKUA_FUZZ_SECONDS:-0}))
for source in "$top"/test/fuzz/*.cc; do
    name=$(basename "$source" .cc)
    check_output "$name" '^Done [0-9]+ runs' fuzz "$name"
done
