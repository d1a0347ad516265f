# shellcheck shell=bash disable=SC2154 # lib.sh comes first
# What the suites share that read UCP's choice of lanes and protocols.

# Runs skua_perftest, and leaves in $scratch/choices a line "OPERATION: SIZES | PROTOCOL | LANES" for each of
# UCP's choices. WAY is stock, loaded or skua_run. With NVML, UCX's own cuda_copy and cuda_ipc load too.
choices() { # WAY FLAG...
    local way=(env)
    [[ $1 == loaded ]] || way+=(-u UCX_MODULE_DIR)
    [[ $1 != skua_run ]] || way+=(skua_run)
    rm -f "$scratch"/log.*
    LD_LIBRARY_PATH=$build/stage/sim/nvml:$LD_LIBRARY_PATH UCX_LOG_FILE=$scratch/log.%p UCX_PROTO_INFO=y \
        UCX_CUDA_IPC_ENABLE_GET_ZCOPY=on with_build --sim cuda "${way[@]}" \
        skua_perftest --local -s 300001 -n 2 -w 0 --verify --json "${@:2}" | tee "$scratch/rows"
    if grep -hE 'UCX +(WARN|ERROR)' "$scratch"/log.*; then return 1; fi
    awk -F ' *[|] *' '$2 ~ /cfg#/ { peer = $2 ~ /self/ ? "self " : ""; getline; operation = peer $2 }
        NF == 5 && $2 ~ /^[0-9]/ { print operation ": " $2 " | " $3 " | " $4 }' "$scratch"/log.* |
        { grep -v '^self ' || :; } | sort -u | tee "$scratch/choices"
    [[ -s $scratch/choices ]]
}

# Every choice for the largest transfers between two GPU buffers is a plain zero-copy on LANE alone.
gpu_transfers_take() { # LANE_PATTERN COUNT
    grep -E '(from|into) cuda[^:]* (from|to) cuda[^:]*: [0-9KM]+\.\.inf' "$scratch/choices" >"$scratch/largest"
    (($(cut -d' ' -f1-3 "$scratch/largest" | sort -u | wc -l) >= $2))
    ! grep -vE "[|] zero-copy( read from remote)? [|] $1\$" "$scratch/largest"
}

host_choices() { grep -vE '^[^:]*(cuda|rocm)' "$scratch/choices"; }

# Host memory gets stock's protocols and lanes, and with `exactly` at stock's sizes.
host_as_stock() { # exactly|roughly WAY FLAG...
    local edit=
    [[ $1 == exactly ]] || edit='s/: [^|]*/: /'
    choices stock -m host "${@:3}"
    host_choices | sed "$edit" | sort -u >"$scratch/stock"
    choices "$2" -m host "${@:3}"
    host_choices | sed "$edit" | sort -u | diff "$scratch/stock" -
}
