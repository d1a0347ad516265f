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

grid() { "$top/bench/compare" --rounds 1 --starts 1 --seconds 0.001 --ranks 2 --patience 30 "$@"; }
export OMPI_MCA_mpi_yield_when_idle=1

grid_on_the_host() {
    grid -o "$scratch/grid" --memories host --sizes 64K --sides stock,loaded
    jq -e '[.cells[] | select(.against_best_stock.loaded > 0) | .work] ==
           ["latency", "bandwidth", "halo", "kv-read", "kv-write", "allreduce"]' "$scratch/grid/grid.json"
}
limit=120 check_output "the grid: each work on the host, and start-up" '^Start-up, loaded [0-9.]+ ms [+-]' grid_on_the_host

grid_on_a_gpu() {
    with_build --sim cuda "$top/bench/compare" -o "$scratch/grid-gpu" --rounds 1 --starts 1 --seconds 0.001 --patience 30 \
        --ranks 2 --gpu sliced --load idle --memories cuda,async,managed,vmm,vmm-fd --works halo,kv-read \
        --sizes 8K --sides run --side staged=UCX_SKUA_ROUTES=staged
    jq -e '(.cells | length) == 10 and all(.cells[]; .sides.run and (.work == "halo" or .sides.staged.bytes.staged > 0))' \
        "$scratch/grid-gpu/grid.json"
}
limit=120 check "the grid: each kind of GPU memory, with the bytes by route" grid_on_a_gpu

tampered_grid() { # HOW
    grid -o "$scratch/$1" --memories host --works kv-write --sizes 4K --sides stock --patience 3 \
        --side "tampered=SKUA_TAMPER=$1 LD_PRELOAD=$build/.libs/libskuatamper.so"
}
check_fails "the grid notices a missing last byte" 'FAILED tampered: .*wrong bytes: from byte 4088' tampered_grid short
check_fails "the grid notices stale data" 'FAILED tampered: .*wrong bytes' tampered_grid drop
check_fails "a side that dies leaves the others' figures" '^host kv-write 1024x4K: [0-9.]+~? - GB/s' tampered_grid die
check_fails "a side that hangs is ended" 'FAILED tampered: .*no answer in 3' tampered_grid hang

check "the grid starts ranks again only for the cells that noise could decide" \
    env PYTHONPATH="$top/bench" python3 -B "$top/test/compare/restarts.py"

made_up_grid() { # FILE, with a line for each sample: GPU WORK SIZE SIDE FIGURE
    echo '{"part":"machine","text":"a made-up machine","command":"x","memory":"cuda","timer":"x","configs":[]}' >"$1"
    jq -nc '{part: "sides", sides: ({stock: "stock", tuned: "stock", run: "skua"} | to_entries |
             map({name: .key, kind: .value, environment: {}, launcher: []}))}' >>"$1"
    jq -Rc 'split(" ") | {part: "grid", gpu: .[0], load: "idle", ranks: 2, memory: "cuda", work: .[1], count: 64,
            size: (.[2] | tonumber), config: .[3], steps: 1, bytes: {ipc: 1e9, host: 1},
            (if .[1] == "latency" then "latency_us" else "gb_s" end): (.[4] | tonumber)}' >>"$1"
}

grid_arithmetic() {
    printf '%s\n' 'mps latency 8 '{'stock 30','tuned 20','run 9','run 10','run 50'} \
        'mps bandwidth 65536 '{'stock 10','tuned 5','run 1'} 'mps latency 64 '{'stock 9','run 10'} \
        'sliced latency 8 '{'stock 10','run 20'} | made_up_grid "$scratch/first"
    printf '%s\n' 'mps bandwidth 65536 '{'stock 20','run 300'} | made_up_grid "$scratch/second"
    "$top/bench/compare" --merge "$scratch/first" "$scratch/second" -o "$scratch/merged" | tee "$scratch/summary"
    grep -x 'Geometric mean, GPU under MPS (target 3x): 3.00x of 3' "$scratch/summary"
    [[ $(sed -n '/worst first/,$s/:.*//p' "$scratch/summary" | paste -sd '|') == \
        '2 of 4 cells are below 0.95x, worst first|cuda latency 8, 2 ranks, sliced, idle|cuda latency 64, 2 ranks, mps, idle' ]]
    grep -F '| us | 30.0 | 20.0 | 10.0 ±205% | 2.00x ipc | 1.3x: met |' "$scratch/merged/report.md"
    grep -F '| GB/s | 20.0 | - | 300 | 15.0x ipc | 6x: met |' "$scratch/merged/report.md"
}
check "the grid: merged runs, the best stock, the mean and the losses" grid_arithmetic

kernel_speeds() {
    printf '%s\n' 'mps latency '{998,970,800}' run 1' 'sliced latency 500 run 1' | made_up_grid "$scratch/idle-kernels"
    jq -c 'if .size then .load = "busy" | .compute_speed = .size / 1000 else . end' "$scratch/idle-kernels" >"$scratch/kernels"
    "$top/bench/compare" --merge "$scratch/kernels" -o "$scratch/busy"
    grep -F '| run | 97.0% | 80.0% | 1 of 3 |' "$scratch/busy/report.md"
}
check "the grid: the speed of the application's kernels" kernel_speeds

long_summary() {
    printf '%s\n' 'mps latency '{1..400}'0 '{'stock 1','run 2'} | made_up_grid "$scratch/long"
    "$top/bench/compare" --merge "$scratch/long" -o "$scratch/many" | tee "$scratch/summary"
    (($(wc -c <"$scratch/summary") <= 10000))
    [[ -s $scratch/many/plots/cuda-latency-2-mps.svg ]]
}
check_output "the grid: a summary stays short, and says what it left out" '^and [0-9]+ more' long_summary
