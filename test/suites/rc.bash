# shellcheck shell=bash disable=SC2154 # lib.sh comes first
# What the suites of skua_rc share.

UCX_SKUA_KERNEL_CONFIG=$(dmabuf_config)
export UCX_SKUA_KERNEL_CONFIG

# The emulator takes long to pin and fill the usual amounts.
lean() { UCX_SKUA_STAGE_BYTES=1M UCX_SKUA_RC_RECEIVE_BUFFERS=64 "$@"; }

# The search path of a process that has the driver for this memory, and no other.
libraries_for() { echo "$build/stage/sim/${1%%-*}:$LD_LIBRARY_PATH"; }
copier_for() { [[ $1 == host ]] || echo ",skua_${1%%-*}"; }

between() { # MEMORY PEER_MEMORY FLAG...
    LD_LIBRARY_PATH=$(libraries_for "$1") UCX_TLS=skua_rc$(copier_for "$1") lean \
        skua_perftest --local -m "$1" --peer-mem "$2" -n 2 -w 0 --offset 3 --verify --json \
        --peer-env "LD_LIBRARY_PATH=$(libraries_for "$2")" --peer-env "UCX_TLS=skua_rc$(copier_for "$2")" "${@:3}"
}

# COMMAND prints COUNT verified results. In each, ROUTES (one, or each side's: dmabuf+staged) carried every
# payload byte and the other GPU routes none; with "any" only the bytes count. The log is kept in $scratch/log.
carried() { # ROUTES COUNT COMMAND...
    local status=0
    "${@:3}" >"$scratch/results" 2>"$scratch/log" || status=$?
    cat "$scratch/log" "$scratch/results"
    ((status == 0))
    awk -F '[^a-z_0-9]+' -v routes="$1" -v count="$2" 'BEGIN { split("dmabuf peermem staged", gpu, " ") }
        { for (i = 1; i < NF; ++i) value[$i] = $(i + 1)
          payload = value["size"] * value["iterations"]
          total = value["host"]
          for (i in gpu) {
              total += bytes = value[gpu[i]]
              if (routes != "any" && (index(routes, gpu[i]) ? bytes < payload : bytes != 0)) wrong = 1
          }
          if (value["verified"] != "true" || total < payload) wrong = 1 }
        END { exit wrong || NR != count }' "$scratch/results"
    if grep -q ' ERROR ' "$scratch/log"; then false; fi
}

# As carried(), and each of SIDES processes has said once why it stages.
staged_for() { # REASON_CODE SIDES ROUTES COUNT COMMAND...
    carried "${@:3}"
    [[ $(grep -c "staging instead of zero-copy: .*\[$1\] Fix: ." "$scratch/log") == "$2" ]]
}

# The run of the README, on default settings.
ten_mebibytes() { # VENDORS FLAG...
    with_build --sim "$1" --vm env "UCX_TLS=skua_rc,skua_${1/,/,skua_}" \
        skua_perftest --local -t ucp_am_bw -m "${1%,*}" -s 10M -n 2 --verify --json "${@:2}"
}

stock_perftest() { # FLAG...
    lean ucx_perftest -p 13400 "$@" &
    until grep -qi ":$(printf %04x 13400) 0*:0000 0A" /proc/net/tcp; do sleep 0.2; done
    lean ucx_perftest 127.0.0.1 -p 13400 "$@"
    wait $!
}

# Sets sent[0] and sent[1] to the packets that each NIC sends while COMMAND runs.
count_packets() { # COMMAND...
    local nic counters=(/sys/class/infiniband/rxe{0,1}/ports/1/hw_counters/sent_pkts)
    sent=()
    for nic in 0 1; do sent[nic]=$(<"${counters[nic]}"); done
    "$@"
    sleep 0.1 # the kernel caches counters for 10 ms
    for nic in 0 1; do sent[nic]=$(($(<"${counters[nic]}") - sent[nic])); done
    echo "packets: ${sent[*]}"
}

# In a /sys of its own, with two sockets: GPU 0 and rxe1 on one, GPU 1 and rxe0 on the other.
# shellcheck disable=SC2016 # the inner shell expands it
sockets='cd "$(mktemp -d)"
    mkdir virtual system
    for folder in virtual system; do mount --bind /sys/devices/$folder $folder; done
    mount --rbind . /sys/devices
    for folder in /sys/bus/pci/devices /sys/class/infiniband; do mount -t tmpfs none $folder; done
    for nic in 0 1; do
        gpu=/sys/devices/pci0000:0$nic/switch/0000:a$((2 - nic)):00.0 card=/sys/devices/pci0000:0$nic/switch/0000:b$nic:00.0
        mkdir -p $gpu $card/infiniband/rxe$nic
        for file in $gpu/numa_node $card/numa_node $card/device $card/vendor; do echo $nic >$file; done
        mount --bind virtual/infiniband/rxe$nic $card/infiniband/rxe$nic
        ln -s $card/infiniband/rxe$nic /sys/class/infiniband
        ln -s $gpu $card /sys/bus/pci/devices
    done
    exec "$@"'
# UCX rates the link between sockets, and a copy through host memory, below a real NIC but above the emulated
# one. The two settings make up for that.
nearer_nic() { # GPU NIC
    count_packets carried dmabuf 2 lean with_build --sim cuda unshare --mount sh -ec "$sockets" sh \
        env UCX_TLS=skua_rc,skua_cuda UCX_DISTANCE_BW=sys:200MBs,auto UCX_RNDV_SCHEME=get_zcopy \
        skua_perftest --local -t tag_bw,ucp_put_bw -m cuda --device "$1,$1" -s 1M -n 2 -w 0 --verify --json
    ((sent[$2] > 4 * sent[1 - $2]))
}

# A ConnectX-8 whose Data Direct function shares a bridge with GPU 0, and only a root complex with GPU 1.
with_data_direct() { # COMMAND...
    local root=/bus/pci/devices/pci0000:a0
    # shellcheck disable=SC2016 # the inner shell expands it
    SKUA_SIM_NIC=mlx5-cx8 SKUA_SIM_DATA_DIRECT=$root/0000:a0:01.0/0000:b1:00.0 unshare --mount sh -ec '
        mount -t tmpfs none /sys/bus/pci/devices
        for device in 0000:a0:01.0/0000:a1:00.0 0000:a0:01.0/0000:b1:00.0 0000:a0:02.0/0000:a2:00.0; do
            mkdir -p "$0/$device"
            ln -s "$0/$device" /sys/bus/pci/devices
        done
        exec "$@"' "/sys$root" "$top/contrib/with-build" --sim cuda,rocm "$@"
}

wire_tests() { # FILTER
    SKUA_WIRE=skua_rc lean with_build --sim cuda,rocm "$build/wire_test" --gtest_filter="$1"
}

rc_tests() { with_build --sim cuda,rocm "$build/rc_test" --gtest_filter="$1"; } # FILTER

# shellcheck disable=SC2034 # the suites use these
nic_profiles=(mlx5 mlx5-cx8 bnxt_re ionic irdma)

reused_addresses() {
    SKUA_TEST_WIRES=skua_rc SKUA_REQUIRE_GPU=cuda,rocm lean with_build --sim cuda,rocm \
        "$build/gpu_test" --gtest_filter='Ucp.AReusedAddress*'
}
