# shellcheck shell=bash disable=SC2154 # lib.sh comes first
# What the suites of the model test share. Each setting must have used the routes that it names.

model() { with_build --sim cuda,rocm env "$@" "$build/model_test"; }

# The emulator takes long to pin and fill the usual amounts.
model_on_rc() { # SETTING...
    model SKUA_WIRE=skua_rc "UCX_SKUA_KERNEL_CONFIG=$(dmabuf_config)" UCX_SKUA_STAGE_BYTES=1M \
        "UCX_SKUA_RC_TIMEOUT=$((2 * ${SKUA_SLOWNESS:-1}))s" \
        UCX_SKUA_RC_RECEIVE_BUFFERS=64 SKUA_MODEL_BYTES=200000 SKUA_MODEL_PATIENCE=90 "$@"
}

each_route_on_shm() {
    check_gtest "staged" model SKUA_MODEL_SEED=1001 UCX_SKUA_ROUTES=staged SKUA_MODEL_ROUTES=staged
    check_gtest "ipc" model SKUA_MODEL_SEED=2001 UCX_SKUA_ROUTES=ipc,staged SKUA_MODEL_ROUTES=ipc \
        SKUA_MODEL_MEMORY=cuda,cuda-vmm-fd
    check_gtest "relay" model SKUA_MODEL_SEED=3001 UCX_SKUA_ROUTES=relay SKUA_MODEL_ROUTES=relay \
        SKUA_MODEL_MEMORY=cuda,cuda-pool,cuda-managed,cuda-vmm,cuda-vmm-fd
    check_gtest "flushes as under skua_run" model SKUA_MODEL_SEED=6001 UCX_FLUSH_WORKER_EPS=n
    check_gtest "the least pool" model SKUA_MODEL_SEED=4001 UCX_SKUA_STAGE_BYTES=64K SKUA_MODEL_BYTES=500000
}
