#!/bin/bash
# The benchmark itself, on stock transports: other suites rely on what it reports.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
export UCX_TLS=sm

# Applies a Python condition to the JSON lines on standard input, which it calls `rows`.
rows_satisfy() {
    python3 -c "import json, sys
rows = [json.loads(line) for line in sys.stdin]
assert ($1), rows"
}

every_test() {
    skua_perftest --local -t all -s 0,1,4097,300K -n 40 -w 2 --offset 3 --verify --json "$@" |
        rows_satisfy 'len(rows) == 28 and all(r["verified"] and r["iterations"] == 40 for r in rows)'
}
check "every test verifies" every_test
check "every test verifies with sleeping workers" every_test -E sleep
over_tcp() { UCX_TLS=tcp every_test -e; }
check "every test verifies over TCP in peer-failure mode" over_tcp

figures_agree() {
    skua_perftest --local -t all -s 1K:4K --duration 0.01 -w 4 --json | rows_satisfy '
        [r["size"] for r in rows] == [1024, 2048, 4096] * 7 and all(
            list(r) == ["test", "size", "iterations", "latency_us_p50", "bandwidth_gb_s", "messages_per_s",
                        "verified", "max_rss_mib", "bytes"]
            and r["bytes"] == {"dmabuf": 0, "peermem": 0, "staged": 0, "host": 0, "ipc": 0, "relay": 0}
            and not r["verified"] and r["latency_us_p50"] > 0 and r["max_rss_mib"] > 1
            and abs(r["messages_per_s"] * r["size"] / 1e9 / r["bandwidth_gb_s"] - 1) < 1e-4 for r in rows)'
}
check "a sweep gives one consistent object a size" figures_agree

log_stays_out() {
    UCX_LOG_LEVEL=debug skua_perftest --local -t tag_lat -n 1 --json 2>"$scratch/log" |
        rows_satisfy 'len(rows) == 1'
    grep -q 'UCX  DEBUG' "$scratch/log"
}
check "--json keeps UCX's log off standard output" log_stays_out
check_output "the table names sizes" '^ucp_get +10 MiB +2 ' skua_perftest --local -t ucp_get -s 10M -n 2 -w 0

client_and_server() {
    skua_perftest -p 14001 &
    skua_perftest 127.0.0.1 -p 14001 -t all -s 64K -n 4 -w 0 --verify --json | rows_satisfy 'len(rows) == 7'
    wait $!
}
check "a server follows its client" client_and_server

stranger() {
    skua_perftest -p 14002 &
    until echo 'GET / HTTP/1.0' 2>/dev/null >/dev/tcp/127.0.0.1/14002; do sleep 0.1; done
    wait $!
}
check_fails "a server refuses another protocol" 'not this version of skua_perftest' stranger

tampered() { # HOW ARGUMENT...
    SKUA_TAMPER=$1 LD_PRELOAD="${LD_PRELOAD-} $build/.libs/libskuatamper.so" \
        ASAN_OPTIONS=verify_asan_link_order=0 \
        skua_perftest --local -s 1000 -n 8 -w 0 -O 2 --seed 1 --verify "${@:2}"
}
for test in tag_lat tag_bw ucp_put_lat ucp_put_bw ucp_get; do
    check_fails "$test notices a missing last byte" 'wrong data in message .*byte 999' tampered short -t $test
done
for test in ucp_am_lat ucp_am_bw; do
    check_fails "$test notices stale data" 'wrong data in message' tampered drop -t $test
done
for test in ucp_put_bw ucp_get; do
    check_fails "$test notices one byte too many" "guard byte .* 1 past" tampered long -t $test
done
check_fails "a refused operation is named" 'ucp_put_nbx failed: Input/output' tampered refuse -t ucp_put_bw
check_fails "a truncated receive is named" 'ucp_tag_recv_nbx failed: .*truncated' tampered long -t tag_bw
check_fails "a killed peer ends the run" 'the peer has gone.*signal 9' \
    tampered none --peer-env SKUA_TAMPER=die -t tag_lat
check_fails "a lost message ends in a time-out" 'nothing has completed for 1 s' tampered drop -t tag_lat --timeout 1
check_fails "a call that hangs ends in a time-out" 'nothing has completed' tampered hang -t ucp_get --timeout 1
check "--peer-env removes a variable" tampered drop --peer-env SKUA_TAMPER -t ucp_am_bw

check_fails "a missing GPU is named" 'the peer failed: cannot use cuda memory on GPU 99' \
    skua_perftest --local -t tag_bw --peer-mem cuda --device 0,99
check_fails "an unknown test lists the tests" 'choose from tag_lat, tag_bw' skua_perftest --local -t tag
check_fails "an unknown memory lists the types" 'choose from host, cuda' skua_perftest --local -t tag_bw -m gpu
for size in '' -1 1.5M 10X 99999999999999999999 2048G 8: 8,,16; do
    check_fails "size '$size' is refused" 'is not a size such as' skua_perftest --local -t tag_bw -s "$size"
done
check_fails "a backward sweep is refused" 'ends below its start' skua_perftest --local -t tag_bw -s 1M:8
check_fails "no iterations are refused" 'not a whole number from 1' skua_perftest --local -t tag_bw -n 0
