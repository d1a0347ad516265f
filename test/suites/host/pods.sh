#!/bin/bash
# Two pods of one host, each with its own network, PID, IPC and mount namespaces, joined by a virtual cable.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"

if ! ip link add name trial type veth peer name other; then
    skip "pods" "this kernel has no veth"
    exit
fi
ip link delete trial

# The server's pod has this suite's network.
cable() {
    unshare --net sleep 600 &
    holder=$!
    until [[ $(readlink "/proc/$holder/ns/net") != "$(readlink /proc/self/ns/net)" ]]; do sleep 0.01; done
    local near=near$holder
    ip link add name "$near" type veth peer name eth0 netns $holder
    net=198.18.$((holder % 250))
    ip address add "$net.1/24" dev "$near"
    ip link set "$near" up
    nsenter --net --target $holder sh -ec "ip address add $net.2/24 dev eth0; ip link set eth0 up; ip link set lo up"
    export UCX_NET_DEVICES=$near
}

# FOLDER of the host is mounted at /dev/shm/NAME, which UCX_SKUA_SHM_DIR names; with "none" nothing is.
pod() { # NAME FOLDER COMMAND...
    [[ $2 == none ]] || mkdir -p "$scratch/$2"
    # shellcheck disable=SC2016 # the inner shell expands it
    local start='mount -t sysfs none /sys; mount -t tmpfs none /dev/shm; mkdir "/dev/shm/$1"
        [ "${2##*/}" = none ] || { mount --bind "$2" "/dev/shm/$1"; export UCX_SKUA_SHM_DIR=/dev/shm/$1; }
        shift 2; exec "$@"'
    "${enter[@]}" unshare --pid --fork --kill-child --ipc --mount-proc sh -ec "$start" - "$1" "$scratch/$2" \
        "$top/contrib/with-build" --sim cuda "${@:3}"
}

# A mount point that is too long for a socket's address.
far_name=$(printf 'volume%.0s' {1..20})

# The client's rows go to $scratch/rows, and the logs to $scratch/{server,client}.
between() { # SERVER_FOLDER CLIENT_FOLDER [CLIENT_WRAPPER...]
    cable
    local enter=()
    pod near "$1" skua_perftest >"$scratch/server" 2>&1 &
    local server=$!
    enter=(nsenter --net --target "$holder")
    UCX_NET_DEVICES=eth0 pod "$far_name" "$2" "${@:3}" skua_perftest "$net.1" -m "${memory:-cuda}" -t tag_bw,ucp_put_bw,ucp_get \
        -s 1M -n 2 -w 0 --verify --json --timeout 30 2>&1 >"$scratch/rows" | tee "$scratch/client"
    wait $server
    cat "$scratch"/{server,rows}
}

# All three tests moved their bytes by ROUTE; "none" is without skua.
carried_by() { # ROUTE
    python3 -c 'import json, sys
rows = [json.loads(line) for line in sys.stdin]
routes = [[route for route, count in row["bytes"].items() if count and route != "host"] or ["none"] for row in rows]
assert routes == 3 * [sys.argv[1:]] and all(row["verified"] for row in rows), routes' "$1" <"$scratch/rows"
}

joined() {
    mkdir "$scratch/shared"
    # A killed worker has left its socket, and a live one is as old.
    pod old shared python3 -c 'import os, subprocess, time
folder = os.environ["UCX_SKUA_SHM_DIR"]
job = subprocess.Popen("skua_perftest --local -t tag_lat -n 1000000000 -E sleep".split(), start_new_session=True)
while len(os.listdir(folder)) < 2: time.sleep(0.05)
os.killpg(job.pid, 9)'
    local stale=("$scratch"/shared/*)
    [[ $(stat -c %a "${stale[0]}") == 600 ]]
    python3 -c 'import socket, sys, time
listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
listener.bind(sys.argv[1])
time.sleep(600)' "${stale[0]}-live" &
    until [[ -S ${stale[0]}-live ]]; do sleep 0.01; done
    touch -d '1 hour ago' "$scratch"/shared/*

    memory=cuda-vmm-fd UCX_SKUA_ROUTES=ipc UCX_TLS=skua_shm,skua_cuda,tcp between shared shared
    carried_by ipc
    if grep -E 'WARN|ERROR' "$scratch"/{server,client}; then return 1; fi
    [[ $(echo "$scratch"/shared/*) == "${stale[0]}-live" ]]
}
check "they meet in a shared folder, and leave it clean" joined

relayed() {
    memory=cuda-pool UCX_SKUA_ROUTES=ipc,relay between shared shared
    carried_by relay
}
check "merely loaded, it relays pool memory between them" relayed

refused() {
    SKUA_SIM_NO_IMPORT=1 between shared shared
    carried_by staged
    grep "cannot map a peer's GPU memory" "$scratch/client"
}
check "where the driver maps nothing, they stage and say so" refused

apart() { # SERVER_SAYS CLIENT_SAYS ARGUMENT...
    between "${@:3}"
    carried_by none
    # UCP asks only the side that connects first.
    local server client
    server=$(grep -c "cannot join a peer on this host.*$1" "$scratch/server" || :)
    client=$(grep -c "cannot join a peer on this host.*$2" "$scratch/client" || :)
    [[ $server$client == @(01|10|11) ]]
}
check "with one folder missing, TCP carries the bytes and the log says why, once" \
    apart 'it has no UCX_SKUA_SHM_DIR; fix: mount' 'this process has no UCX_SKUA_SHM_DIR; fix: mount' one none
check "different folders are named" apart 'is not our /dev/shm/near' 'is not our /dev/shm/volume' one two

another_user() {
    mkdir -m 1777 "$scratch/open"
    apart 'another user; fix' 'another user; fix' open open \
        setpriv --reuid 4321 --regid 4321 --clear-groups --inh-caps +dac_read_search --ambient-caps +dac_read_search
}
if setpriv --reuid 4321 true 2>/dev/null; then
    check "another user is not joined" another_user
else
    skip "another user is not joined" "only root can become another user"
fi

unusable() { UCX_SKUA_SHM_DIR=/proc/none UCX_TLS=skua_shm skua_perftest --local -t tag_lat -n 1 -w 0 --verify; }
check_output "a folder that cannot be used is named, and the namespace still serves" \
    'UCX_SKUA_SHM_DIR=/proc/none cannot be used.*No such file' unusable
