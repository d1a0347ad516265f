#!/bin/bash
# bench/compare's machinery and arithmetic. No case here judges a speed.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"

briefly() { "$top/bench/compare" --rounds 1 --seconds 0.001 --max-size 16 --rows lat8,rate8 "$@"; }

on_the_host() {
    briefly -o "$scratch/host" --memory host --parts table,curves --configs stock,skua
    python3 -c 'import sys, xml.etree.ElementTree as tree
assert len(tree.parse(sys.argv[1]).findall("{*}polyline")) == 2' "$scratch/host/latency.svg"
}
check_output "it times stock UCX and skua" 'tag_lat -m host -s 8. \| [0-9.]+ us \| - \| [0-9.]+ us \| [0-9.]+x' on_the_host
check_fails "it keeps an earlier run" 'exists' briefly -o "$scratch/host"

# Stock cuda_copy does not load on the simulated GPU.
check_output "it measures the limits and verifies, on a GPU" 'tag_lat -m cuda -s 8.*us \([0-9]+%\) \| 7x' \
    with_build --sim cuda "$top/bench/compare" -o "$scratch/gpu" --rounds 1 --seconds 0.001 --max-size 16 \
    --rows lat8 --configs skua --parts limits,table,verify
check_fails "it notices when skua carries nothing" 'carried nothing' \
    briefly -o "$scratch/idle" --memory host --parts table --configs skua --skua-env UCX_TLS=sm

rendered() {
    mkdir -p "$scratch/made-up"
    cat >"$scratch/made-up/results.jsonl" <<'END'
{"part":"machine","text":"a made-up machine","command":"x","memory":"cuda","timer":"x","configs":[{"name":"stock","kind":"stock","environment":{}},{"name":"big","kind":"tuned","environment":{}},{"name":"skua","kind":"skua","environment":{}}]}
{"part":"limits","gpu":"none","hop_us":10,"hop_to_host_us":5,"copies_per_s":1e6,"pipeline_gb_s":30}
{"part":"table","config":"stock","case":"tag_lat -m gpu -s 8","latency_us":160}
{"part":"table","config":"big","case":"tag_lat -m gpu -s 8","latency_us":80}
{"part":"table","config":"skua","case":"tag_lat -m gpu -s 8","latency_us":19}
{"part":"table","config":"skua","case":"tag_lat -m gpu -s 8","latency_us":20}
{"part":"table","config":"skua","case":"tag_lat -m gpu -s 8","latency_us":23}
{"part":"table","config":"stock","case":"tag_bw -m gpu -s 64M","gb_s":12}
{"part":"table","config":"big","case":"tag_bw -m gpu -s 64M","gb_s":11}
{"part":"table","config":"skua","case":"tag_bw -m gpu -s 64M","gb_s":27}
{"part":"curves","config":"stock","case":"tag_lat -m gpu -s 1K","latency_us":10}
{"part":"curves","config":"skua","case":"tag_lat -m gpu -s 1K","latency_us":12.5}
END
    "$top/bench/compare" --render -o "$scratch/made-up" >"$scratch/report"
    grep -F '| 160 us | 80.0 us (big) | 20.0 us ±10% | 8.00x | 4.00x | 10.0 us (50%) | 7x: met |' "$scratch/report"
    grep -F '| the defaults | 27.0 GB/s | 2.25x | 2.25x | 30.0 GB/s (90%) | 92% of the limit: **missed** |' "$scratch/report"
    grep -F 'more than 5% slower: 1K (0.800x)' "$scratch/report"
}
check "medians, ratios and verdicts" rendered

damaged() {
    mkdir "$scratch/damaged"
    printf '[1]\n' >"$scratch/damaged/results.jsonl"
    "$top/bench/compare" --render -o "$scratch/damaged"
}
check_fails "a damaged result is named" 'line 1: not a result' damaged
