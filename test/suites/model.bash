# shellcheck shell=bash disable=SC2154 # lib.sh comes first
# What the suites of the model test share. Each setting must have used the routes that it names.

model() { with_build --sim cuda,rocm env "$@" "$build/model_test"; }

model_on_shm() {
    check_gtest "every route and kind of memory" model SKUA_MODEL_ROUTES=ipc,relay,staged,host
    check_gtest "staged" model SKUA_MODEL_SEED=1001 UCX_SKUA_ROUTES=staged SKUA_MODEL_ROUTES=staged
    check_gtest "ipc" model SKUA_MODEL_SEED=2001 UCX_SKUA_ROUTES=ipc SKUA_MODEL_ROUTES=ipc \
        SKUA_MODEL_MEMORY=cuda,cuda-vmm-fd
    check_gtest "relay" model SKUA_MODEL_SEED=3001 UCX_SKUA_ROUTES=relay SKUA_MODEL_ROUTES=relay \
        SKUA_MODEL_MEMORY=cuda,cuda-pool,cuda-managed,cuda-vmm,cuda-vmm-fd
    check_gtest "the least pool" model SKUA_MODEL_SEED=4001 UCX_SKUA_STAGE_BYTES=64K SKUA_MODEL_BYTES=500000
}
