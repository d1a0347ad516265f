#!/bin/bash
# UCX as Python's wheels bring it: renamed, opened late and locally, of any version, and beside another.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
unset UCX_MEM_BISTRO_GRACE_DURATION # two UCXs must get the chance to hook at the same time
# shellcheck source=test/suites/transfers.bash
source "$top/test/suites/transfers.bash"

make -sC "$build" install DESTDIR="$scratch/root" >"$scratch/log" 2>&1
prefix=$scratch/root$(make_variable prefix)
python=$(python3 -c 'import sys; print(sys.executable)')
plain=$build/wheel-agent.so
# UCX 1.20's tcp reads the host id in a loopback address as an IP address, and wants a route to it.
ip route add default dev lo

# Each wheel has a folder of packages to itself.
wheel() { # NAME VERSION [FILE...]
    python3 "$top/test/wheel/pack.py" "$SKUA_DEPS/ucx-$2" "$scratch/$1/agent" "$plain" "${@:3}"
    echo "$scratch/$1/agent/wheel-agent.so"
}
new=$(wheel new 1.22 "$SKUA_DEPS/ucx-1.22/bin/ucx_info")
twin=$(WHEEL_ENDING=.so wheel twin 1.22)
old=$(wheel old 1.20)
future=$(wheel future 1.22)
past=$(wheel past 1.18)
sed -i 's/1\.22\.\([0-9]\x00\)/1.99.\1/' "$scratch"/future/agent.libs/libucp*
sed -i 's/1\.18\.\([0-9]\x00\)/1.17.\1/' "$scratch"/past/agent.libs/libucp*

# In each UCX of both processes, skua must have carried all of the agent's GPU bytes: CUDA's by ipc, and
# ROCm's by any route, since the simulated runtime shares no memory.
carried() { # MEMORY AGENTS COMMAND...
    local agents routes=ipc settings=(UCX_SKUA_STATS=y)
    [[ $1 == cuda ]] || routes='staged|ipc|relay'
    # On a loaded machine the simulated GPU looks busy, and skua would stage.
    [[ $1 != cuda ]] || settings+=(UCX_SKUA_ROUTES=ipc)
    read -ra agents <<<"$2"
    bare "${settings[@]}" "${@:3}" "$python" "$top/test/wheel/exchange.py" "$1" "${agents[@]}" 2>&1 | tee "$scratch/log"
    if grep -E 'UCX +(WARN|ERROR)' "$scratch/log" | grep -v 'staging instead of zero-copy'; then return 1; fi
    awk -F '[ =]' -v routes="^($routes)$" -v wanted=$((2 * ${#agents[@]})) '
        /^verified/ { moved = $2 }
        /skua bytes:/ { n++; for (i = 1; i < NF; i++) if ($i ~ routes) sum[n] += $(i + 1) }
        END { for (i = 1; i <= n; i++) if (sum[i] != moved) exit 1; exit n != wanted || moved == 0 }' "$scratch/log"
}
loaded=UCX_MODULE_DIR=$prefix/lib/skua
run=$prefix/bin/skua_run

check "NIXL's features and settings, on a plain UCX" carried cuda "$plain" "$loaded"
check "a renamed UCX loads skua, and no other UCX comes in" carried cuda "$new" "$loaded"
check "ROCm memory, under skua_run" carried rocm "$new" PYTHONPATH="$scratch/new" "$run"
check "skua_run finds that Python's UCX is older, and preloads" carried cuda "$old" PYTHONPATH="$scratch/old" "$run"
check "two UCXs of one version" carried cuda "$new $twin" "$loaded"
# A crash would need a rare overlap, so read the system calls. Each thread is refused the lock three times.
hooks_in_turn() {
    carried cuda "$new $twin" "$loaded" "$(command -v strace)" -ff -y -o "$scratch/trace" --seccomp-bpf \
        -e trace=mmap,mprotect,flock -e inject=flock:error=EAGAIN:when=1..3
    python3 "$top/test/wheel/hook_turns.py" 2 4 "$scratch"/trace.*
}
check "they take turns at hooking the driver" hooks_in_turn
# A wheel's own modules bind to a global UCX, so the two start in turn unless the wheel has none.
beside_mpi() { # HOW WHEEL OLDER_WHEEL [SETTING]
    check "an older wheel, and then an MPI's UCX in the global scope, $1" \
        carried cuda "$3 $plain:global" PYTHONPATH="${3%/agent/*}" "${@:4}" "$run"
    # Under RTLD_DEEPBIND, UCX may find no `environ`, and crash in looking for unused variables.
    check "an MPI's UCX in the global scope, and then a wheel's, $1" \
        carried cuda "$plain:global $2:deep" "$loaded" UCX_WARN_UNUSED_ENV_VARS=n "${@:4}"
}
beside_mpi "started in turn" "$new" "$old" EXCHANGE_IN_TURN=1
wheel_without_transports() { wheel "$@" && rm "$scratch/$1"/agent.libs/ucx/libuct_*; }
beside_mpi "started at once" "$(wheel_without_transports lean 1.22)" "$(wheel_without_transports lean-old 1.20)"
# The program holds the live copy of the list that it prints.
check_output "a program that is linked to a renamed UCX" '^UCX_SKUA_ROUTES=' bare "$loaded" "$scratch/new/agent/ucx_info" -f

# One line from each of the two processes, which do their work as if skua were not there.
told_once() { # PATTERN AGENT COMMAND...
    bare "${@:3}" "$python" "$top/test/wheel/exchange.py" host "$2" 2>&1 | tee "$scratch/log"
    [[ $(grep -c "WARN  skua: $1" "$scratch/log") == 2 && $(grep -cE 'UCX +(WARN|ERROR)' "$scratch/log") == 2 ]]
}
check "a later UCX is told once, and left alone" told_once '.*1.18 to 1.22.* runs UCX 1.99.0' "$future" "$loaded"
check "so is an earlier one" told_once '.* runs UCX 1.17' "$past" "$loaded" LD_PRELOAD="$prefix/lib/libskua.so.0"

libskua_first() {
    bare "$loaded" UCX_MODULES=^skua\* "$python" - "$prefix/lib/libskua.so.0" "$new" <<'END'
import ctypes, socket, sys
from concurrent.futures import ThreadPoolExecutor
skua = ctypes.CDLL(sys.argv[1])
skua.skua_version()
assert "libucs" not in open("/proc/self/maps").read()
exchange = ctypes.CDLL(sys.argv[2]).agent_exchange
ends = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
moved = sum(ThreadPoolExecutor().map(lambda end: exchange(end.fileno(), b"cuda", 1000 * end.fileno()), ends))
counters = (ctypes.c_uint64 * 32)()
assert skua.skua_read_counters(counters, ctypes.c_size_t(32)) == 0
assert sum(counters) >= moved > 0, list(counters)
assert "libucs.so" not in open("/proc/self/maps").read()
END
}
check "libskua serves a UCX that is opened after it" libskua_first

needs_only_libc() {
    bare ldd "$prefix/lib/libskua.so.0" >"$scratch/needed"
    ! grep -vE 'vdso|ld-linux|lib(c|dl|skuapreload)\.so' "$scratch/needed"
}
check "preloading libskua brings neither UCX nor libstdc++" needs_only_libc

info() { bare PYTHONPATH="$scratch/$1" "$prefix/bin/skua_info" "${@:2}"; }
check_output "skua_info finds a Python's UCX" "uses UCX 1.20.*/old/agent.libs/libucp-" info old --for "$python"
check_fails "skua_info says that skua does not fit" 'does not fit' info future --for "$python"
in_json() { info none --json --for "$SKUA_DEPS/openmpi/bin/mpiexec" | jq -e '.ucx | length == 1 and .[0].fits'; }
check "skua_info finds a launcher's UCX" in_json
check_fails "skua_info says when it finds none" 'Found no UCX' info none --for sh
check_fails "skua_info names what is no program" "'nothing' is no program" info none --for nothing

printf '#!/usr/bin/env %s\nraise SystemExit(9)\n' "$python" >"$scratch/serve"
chmod +x "$scratch/serve"
check_output "skua_run --check follows a script behind a launcher" 'uses UCX 1.20' \
    bare PYTHONPATH="$scratch/old" "$run" --check env A=b "$scratch/serve" --port 1
check_output "skua_run --env fits the command" 'LD_PRELOAD=.*libskua' bare PYTHONPATH="$scratch/old" "$run" --env "$python"
no_preload() {
    bare PYTHONPATH="$scratch/new" "$run" --env "$python" >"$scratch/settings"
    ! grep LD_PRELOAD "$scratch/settings"
}
check "skua_run preloads nothing for UCX 1.22" no_preload

truncate -s 4096 "$prefix/lib/skua/libskua_shm.so.0"
check "a damaged plugin is named once" told_once 'cannot bind .*libskua_shm.* damaged' "$new" "$loaded"
patchelf --add-needed libstdc++.so.99 "$prefix/lib/skua/libskualoader.so.0"
check "so is a library that skua lacks" told_once 'it does not load.*libstdc++.so.99.*LD_PRELOAD' "$new" "$loaded"
