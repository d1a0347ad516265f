#!/bin/bash
# The simulated drivers, and the scripts on which the other suites rely.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"

check_gtest "simulated drivers" with_build --sim cuda,rocm "$build/test_sim" --gtest_filter='-Verbs.*'

check_output "UCX's allocation hooks patch the simulated driver" 'bistro: installed [1-9]' \
    with_build --sim cuda env UCX_MEM_LOG_LEVEL=info UCX_TLS=self,sm ucx_info -p -u t

one_test() { with_build --sim cuda,rocm env "$@" "$build/test_sim" --gtest_filter='*.AFreedAddress*'; }
check_fails "the environment fails a call, and says so" '^skua-sim: failing cuMemAlloc' \
    one_test SKUA_SIM_FAIL=cuMemAlloc:2 SKUA_SIM_REPORT=1

ends_with() { local status=0; "${@:2}" || status=$?; ((status == $1)); }
check "a call can crash" ends_with 139 one_test SKUA_SIM_FAIL=cuInit=crash
check "a call can hang" ends_with 124 one_test SKUA_SIM_FAIL=cuInit=hang timeout 0.5

refused() { # PATTERN COMMAND...
    ends_with 125 "${@:2}" 2>"$scratch/errors"
    grep -E "$1" "$scratch/errors"
}
for setting in FAIL=cuInit:0 FAIL=cuInit=x NO_GDR=9 BAR_BYTES=1.5M CUDA_GPUS=-1; do
    check "SKUA_SIM_$setting is refused" refused "SKUA_SIM_${setting%%=*} cannot be" one_test "SKUA_SIM_$setting"
done
check "with-build refuses an unknown vendor" refused 'takes cuda, rocm and kfd' with_build --sim intel true
check "rdma-vm refuses a bad number" refused 'not a positive number' "$top/contrib/rdma-vm" -t 0 -- true

nested() {
    [[ $(with_build --sim cuda printenv LD_LIBRARY_PATH) == \
        "$(with_build --sim cuda "$top/contrib/with-build" --sim cuda printenv LD_LIBRARY_PATH)" ]]
}
check "with-build nests" nested

every_verdict() {
    cat >"$scratch/suite.sh" <<END
source $(printf %q "$top/test/suites/lib.sh")
midway() { false; true; }
check good true
check midway midway
check_output unmatched yes echo no
check_fails succeeds '' true
check_fails missing '' no-such-program
limit=1 check slow sleep 100
check_gtest empty true
check_gtest mixed printf '%s\n' '[       OK ] a.b (0 ms)' '[  FAILED  ] a.c (0 ms)' '[  SKIPPED ] a.d (0 ms)'
skip absent reason
no-such-command
:
END
    SKUA_ONLY='' bash "$scratch/suite.sh"
}
check_fails "a suite counts each kind of failure" ': 2 passed, 8 failed, 2 skipped$' every_verdict

suite_of() { # LINE...
    printf '%s\n' "source $(printf %q "$top/test/suites/lib.sh")" "$@" >"$scratch/suite.sh"
    SKUA_ONLY='' bash "$scratch/suite.sh"
}
check_fails "a suite of skipped cases does not pass" ': 0 passed, 1 failed, 1 skipped$' suite_of 'skip absent reason'
check_fails "nor does a program of skipped tests" ': 1 passed, 1 failed, 1 skipped$' \
    suite_of 'check good true' "check_gtest idle echo '[  SKIPPED ] a.d (0 ms)'"

through_the_machine() {
    local status=0
    cd "$scratch"
    mkdir kept
    echo seen >input
    # shellcheck disable=SC2016 # the guest expands it
    WORD='a "b"' SKUA_VM_OPTIONS="-w kept" with_build --vm sh -c \
        'cat input; echo "$WORD" >&2; touch kept/file lost; exit 9' >out 2>err || status=$?
    [[ $status == 9 && $(<out) == seen && $(<err) == 'a "b"' && -e kept/file && ! -e lost ]]
}
limit=180 check "--vm passes files, environment, both streams and the status" through_the_machine

# The first two files cannot be read as one unit, and the fault is in the second.
mkdir "$scratch/src"
echo 'static int name = 0;' >"$scratch/src/a.cc"
echo 'static int* name = 0;' >"$scratch/src/b.cc"
echo 'static int other = 0;' >"$scratch/src/c.cc"
echo 'int  spaced;' >"$scratch/src/d.h"
printf '#!/bin/bash\ncd there\n' >"$scratch/src/script"
echo 'def untyped(x): pass' >"$scratch/src/e.py"
lint() { (cd "$scratch/src" && "$top/contrib/lint" "$@"); }
check "lint passes clean files" lint a.cc c.cc
check_fails "lint runs clang-tidy on files that clash" 'b.cc:1:.*modernize-use-nullptr' lint a.cc b.cc c.cc
check_fails "lint runs clang-tidy on joined files" 'b.cc:1:.*modernize-use-nullptr' lint b.cc c.cc
check_fails "lint runs clang-format" 'd.h:1:.*clang-format' lint d.h
check_fails "lint runs shellcheck" 'SC2164' lint script
check_fails "lint runs mypy" 'missing a type annotation' lint e.py

limit=300 check_output "quickstart ends in a verified transfer" '^ucp_am_bw +10 MiB' "$top/contrib/quickstart"
