# shellcheck shell=bash
# What every suite sources first. A suite is a script that can be run by itself: those in a folder vm/
# move into the Soft-RoCE machine, those in pair/ into the first of two joined machines, and the others
# into a network namespace with loopback only.
#
#   check        NAME COMMAND...          passes if COMMAND succeeds
#   check_output NAME PATTERN COMMAND...  ... and its output has a line that matches (grep -E)
#   check_fails  NAME PATTERN COMMAND...  passes if COMMAND exits with an error and prints PATTERN
#   check_gtest  NAME COMMAND...          counts each test of a GoogleTest program
#   skip         NAME REASON
#
# A suite or a GoogleTest program in which everything is skipped fails.
# COMMAND may be a shell function, which runs under `set -e -o pipefail`. It gets $limit seconds
# (`limit=120 check ...`), and whatever it leaves running is ended. $SKUA_ONLY picks cases by a pattern.
# $SKUA_GTEST_ONLY leaves out all but the GoogleTest programs, and $SKUA_SLOWNESS multiplies the limits.
# $top is the source tree, $build the build folder, $scratch a folder that goes with the suite.
set -uo pipefail

top=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
build=${SKUA_BUILD:-$top/build}
suite=$(realpath -- "$0")
PATH=$PATH:/usr/sbin:/sbin # for ip, which an ordinary user's PATH lacks

if [[ ${suite%/*} == */vm || ${suite%/*} == */pair ]]; then
    [[ ${suite%/*} == */vm ]] || export SKUA_VM_OPTIONS="-2 ${SKUA_VM_OPTIONS-}"
    [[ -e /run/skua-vm && -n ${SKUA_SUITE_READY-} ]] ||
        SKUA_SUITE_READY=1 exec "$top/contrib/with-build" --vm "$BASH" "$suite" "$@"
elif [[ -z ${SKUA_SUITE_READY-} ]]; then
    namespaces=(--net)
    ((EUID == 0)) || namespaces+=(--map-root-user)
    # shellcheck disable=SC2016 # the inner shell expands it
    SKUA_SUITE_READY=1 exec "$top/contrib/with-build" unshare "${namespaces[@]}" \
        sh -c 'ip link set lo up && exec "$@"' sh "$BASH" "$suite" "$@"
fi

suite=${suite#"$top/test/suites/"}
suite=${suite%.sh}
scratch=$(mktemp -d)
limit=60
[[ ! -e /run/skua-vm ]] || limit=180 # emulation is slow, and more so on a busy host
export build
# UCX otherwise spins for 50 ms at each function that it hooks, which is most of a short process's life.
export UCX_MEM_BISTRO_GRACE_DURATION=5ms
declare -A _count=([passed]=0 [failed]=0 [skipped]=0)
_groups=()

with_build() { "$top/contrib/with-build" "$@"; }
make_variable() { make -sC "$build" --eval "value: ; @echo \$($1)" value; }

# Prints the path of a kernel config that allows dma-buf.
dmabuf_config() {
    printf 'CONFIG_%s=y\n' PCI_P2PDMA DMABUF_MOVE_NOTIFY >"$scratch/config"
    echo "$scratch/config"
}

_record() { # OUTCOME TEXT [HOW_MANY]
    _count[$1]=$((${_count[$1]} + ${3:-1}))
    printf '%-7s %s: %s\n' "$1" "$suite" "$2"
}

_fail() { # TEXT [HOW_MANY]
    _record failed "$@"
    tail -n "${SKUA_LINES:-80}" "$scratch/.output" | sed 's/^/    | /'
}

_end_groups() {
    local group
    for group in "${_groups[@]}"; do kill -KILL -- "-$group" 2>/dev/null || :; done
    _groups=()
}

# Sets _status, _verdict (the status in words) and _took.
_run() {
    local start=$SECONDS limit=$((limit * ${SKUA_SLOWNESS:-1}))
    set -m
    (trap - ERR; set +m -e; "$@") </dev/null >"$scratch/.output" 2>&1 &
    _groups=($!)
    (sleep "$limit"; kill -KILL -- "-${_groups[0]}") </dev/null >/dev/null 2>&1 &
    _groups+=($!)
    disown $!
    set +m
    _status=0
    wait "${_groups[0]}" 2>/dev/null || _status=$?
    _end_groups
    _took="$((SECONDS - start)) s"
    _verdict="exit status $_status"
    ((_status != 137 || SECONDS - start < limit)) || _verdict="no end after $limit s"
}

_chosen() { [[ $1 =~ ${SKUA_ONLY:-.} && (-z ${SKUA_GTEST_ONLY-} || ${FUNCNAME[1]} == check_gtest) ]]; }

_judge() { # NAME STATUS_IS_RIGHT PATTERN
    if (($2 == 0)); then
        _fail "$1 ($_verdict)"
    elif [[ -n $3 ]] && ! grep -aqE -- "$3" "$scratch/.output"; then
        _fail "$1 (no output matches '$3')"
    else
        _record passed "$1 ($_took)"
    fi
}

check() { check_output "$1" '' "${@:2}"; }

check_output() {
    _chosen "$1" || return 0
    _run "${@:3}"
    _judge "$1" $((_status == 0)) "$2"
}

# A time-out, a crash and a missing program are not the error that was asked for.
check_fails() {
    _chosen "$1" || return 0
    _run "${@:3}"
    _judge "$1" $((_status > 0 && _status < 124)) "$2"
}

skip() {
    _chosen "$1" || return 0
    _record skipped "$1: $2"
}

check_gtest() {
    _chosen "$1" || return 0
    local outcome text passed=0 failures=() skips=0
    GTEST_COLOR=no GTEST_BRIEF=0 GTEST_PRINT_TIME=1 _run "${@:2}"
    while read -r outcome text; do
        case $outcome in
            OK) passed=$((passed + 1)) ;;
            FAILED) failures+=("${text%%[, ]*}") ;;
            SKIPPED) skips=$((skips + 1)); _record skipped "$1: $text" ;;
        esac
    done < <(awk '/^\[ RUN +\]/ { reason = ""; next }
        /^\[ +(OK|FAILED|SKIPPED) +\] .* ms\)$/ { print $2, $4, reason; next }
        NF && !/: Skipped$/ { reason = "(" $0 ")" }' "$scratch/.output")
    ((passed == 0)) || _record passed "$1 ($passed tests, $_took)" $passed
    sed -i -E '/^\[ RUN +\]/{N;/\n\[ +OK \]/d}' "$scratch/.output"
    if ((${#failures[@]})); then
        _fail "$1 (${failures[*]})" ${#failures[@]}
    elif ((_status != 0 || passed == 0)); then
        _fail "$1 ($_verdict after $passed tests, with $skips skipped)"
    fi
}

_finish() {
    local status=$?
    trap - ERR
    _end_groups
    rm -rf "$scratch"
    ((status == 0)) || _record failed "the script ended with status $status"
    ((_count[skipped] == 0 || _count[passed] + _count[failed] > 0)) || _record failed "every case was skipped"
    echo "suite $suite: ${_count[passed]} passed, ${_count[failed]} failed, ${_count[skipped]} skipped"
    exit $((_count[failed] > 0))
}
trap _finish EXIT
trap '_record failed "line $LINENO, outside any case: $BASH_COMMAND"' ERR
trap 'exit 130' INT
trap 'exit 143' TERM
