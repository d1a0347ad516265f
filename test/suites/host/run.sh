#!/bin/bash
# skua_run by itself; the MPI suites use it in earnest.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
unset UCX_MEM_BISTRO_GRACE_DURATION # skua_run would pass it on
unset UCX_MODULE_DIR UCX_TLS

check_output "it loads skua, without a warning" '^tag_bw .* (staged|ipc)' \
    with_build --sim cuda env -u UCX_MODULE_DIR bash -c 'set -o pipefail
        skua_run skua_perftest --local -t tag_bw -m cuda -s 1M -n 4 --verify 2>&1 | sed "/WARN\|ERROR/q1"'

keeps_settings() {
    UCX_TLS=tcp OMPI_MCA_pml=ob1 OMPI_MCA_pml_ucx_tls=rc UCX_MODULE_DIR=/theirs UCX_PLUGIN_PATH=/a:/b \
        skua_run env >"$scratch/env"
    for line in UCX_TLS=tcp OMPI_MCA_pml=ob1 UCX_MODULE_DIR=/theirs "UCX_PLUGIN_PATH=/a:/b:$build/stage/lib/skua"; do
        grep -xF "$line" "$scratch/env"
    done
    ! grep -E opal_common_ucx_tls "$scratch/env"
}
check "it keeps what the user has set, also under a synonym" keeps_settings

check_output "it leaves the transport list alone" '^no list$' skua_run sh -c 'printenv UCX_TLS || echo no list'

keeps_configuration() {
    mkdir "$scratch/conf"
    printf '\xef\xbb\xbfUCX_MODULE_DIR = /theirs ; for now\r\n# UCX_PLUGIN_PATH=/not\r\nUCX_PLUGIN_PATH=/a\r\nUCX_TLS=tcp,self' \
        >"$scratch/conf/ucx.conf"
    export UCX_CONFIG_DIR=$scratch/conf
    skua_run ucx_info -c | tee "$scratch/effective"
    for line in UCX_TLS=tcp,self UCX_MODULE_DIR=/theirs "UCX_PLUGIN_PATH=/a:$build/stage/lib/skua"; do
        grep -xF "$line" "$scratch/effective"
    done
}
check "it keeps what ucx.conf has set" keeps_configuration

choices() {
    diff <(skua_run --env) <(skua_run --mpich-shm --ucx-windows --env) >"$scratch/changes" || :
    diff <(grep '^[<>]' "$scratch/changes") - <<'END'
< export MPIR_CVAR_NOLOCAL='1'
> export OMPI_MCA_osc_ucx_priority='101'
END
}
check "each choice changes one variable" choices

same_as_running() {
    export OMPI_MCA_osc=$'it\'s "odd" $HOME `id` \\\n[x]'
    diff <(skua_run env -u _ | sort) <(eval "$(skua_run --env)"; env -u _ | sort)
    diff <(skua_run --env) <(skua_run skua_run --env)
}
check "--env gives a shell the same, and nesting changes nothing" same_as_running
# shellcheck disable=SC2016 # these must stay literal
{
    check_output "--env=tcl quotes" '^setenv OMPI_MCA_osc "\\\[\\\$x\\"\\]"$' env 'OMPI_MCA_osc=[$x"]' skua_run --env=tcl
    check_output "--env=lua quotes" '^setenv\("OMPI_MCA_osc", "a\\"\\\\"\)$' env $'OMPI_MCA_osc=a"\\' skua_run --env=lua
}

moved() {
    mkdir -p "$scratch/else where/bin" "$scratch/else where/lib/skua"
    cp "$build/stage/bin/skua_run" "$scratch/else where/bin"
    touch "$scratch/else where/lib/skua/libskuacore.so.0"
    ln -s "else where/bin/skua_run" "$scratch/link"
    "$scratch/link" printenv UCX_MODULE_DIR
}
check_output "it follows a moved installation" '/else where/lib/skua$' moved

# Open MPI 4 is not among the dependencies, so a script shows what its launcher would get.
# shellcheck disable=SC2016 # the script expands it
printf '#!/bin/sh\necho "$* list=$OMPI_MCA_mca_base_env_list"\n' >"$scratch/orterun"
chmod +x "$scratch/orterun"
ln -s orterun "$scratch/mpirun"
check_output "orterun gets -x for each program" '^(-x \w+ )*-x UCX_SKUA_RUN .*a : (-x \w+ )*-x UCX_SKUA_RUN .*b list=$' \
    env "PATH=$scratch:$PATH" skua_run mpirun a : b
check_output "orterun gets no -x beside a list of variables" '^a list=UCX_TLS=tcp;A;UCX_FLUSH_WORKER_EPS;UCX_MODULE_DIR;UCX_SKUA_RUN$' \
    env 'OMPI_MCA_mca_base_env_list=UCX_TLS=tcp;A' skua_run "$scratch/mpirun" a

status_is() { # STATUS COMMAND...
    local status=0
    "${@:2}" || status=$?
    ((status == $1))
}
check "the command's status is its own" status_is 7 skua_run -- sh -c 'exit 7'
check_output "a missing command is 127" "cannot run 'no-such-command'" status_is 127 skua_run no-such-command
check_output "an unknown flag is 125" '^usage' status_is 125 skua_run --env=fish
check_output "no command is 125" '^usage' status_is 125 skua_run
