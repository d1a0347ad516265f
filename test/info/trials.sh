# shellcheck shell=bash disable=SC2154,SC2034 # the variables are test/suites/lib.sh's
# Set-up for the suites that run skua_info's trials on simulated GPUs and Soft-RoCE.
UCX_SKUA_KERNEL_CONFIG=$(dmabuf_config)
export UCX_SKUA_KERNEL_CONFIG UCX_NET_DEVICES=rxe0:1 SKUA_SIM_CUDA_GPUS=1 SKUA_SIM_ROCM_GPUS=1

# Every pattern must match the report, read as one line.
reports() { # PATTERN... -- COMMAND...
    local patterns=() pattern text
    while [[ $1 != -- ]]; do patterns+=("$1"); shift; done
    text=$("${@:2}" | tee /dev/stderr | tr -s ' \n' ' ')
    for pattern in "${patterns[@]}"; do [[ $text =~ $pattern ]] || { echo "no match: $pattern"; return 1; }; done
}
cuda() { with_build --sim cuda env "$@"; }
