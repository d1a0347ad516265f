#!/bin/bash
# What `make install` and `make dist` deliver, and contrib/verify-hardware. long/install builds from them.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"

root=$scratch/root
prefix=$root$(make_variable prefix)
version=$(make_variable VERSION)

installs_the_list() {
    make -sC "$build" install DESTDIR="$root"
    diff <(cd "$prefix" && find . ! -type d | sort) <(printf './%s\n' bin/skua_{info,perftest,run} include/skua.h \
        lib/libskua.so{,.0,.0.0.0} lib/pkgconfig/skua.pc lib/skua/libuct_skua{cuda,rocm,rc,shm}.so{,.0,.0.0.0} \
        lib/skua/libskua{core,loader,preload,_{api,cuda,rocm,rc,shm}}.so.0 \
        share/man/man1/skua_{info,perftest,run}.1 | sort)
}
check "make install puts these files into DESTDIR, and no others" installs_the_list

# Debug information names the sources, as it should.
no_stray_paths() {
    find "$prefix" -type f \( -path '*/bin/*' -o -name '*.so*' \) -exec strip --strip-debug {} +
    [[ -x $prefix/bin/skua_run ]]
    ! grep -rlF -e "$top" -e "$build" -e "$scratch" "$root"
}
check "no installed file points into the checkout, the build or DESTDIR" no_stray_paths

uninstalls() {
    make -sC "$build" uninstall DESTDIR="$root"
    ! find "$root" ! -type d | grep .
}
check "make uninstall leaves no file" uninstalls

tarball_is_complete() {
    make -sC "$build" dist distdir="$scratch/skua"
    tar -tf "$scratch/skua.tar.gz" | sed "s|^${scratch#/}/skua/||" | sort >"$scratch/packed"
    grep -x configure "$scratch/packed"
    ! git -C "$top" ls-files | sort | comm -23 - "$scratch/packed" | grep .
}
if [[ -e $top/.git ]]; then
    check "the tarball has every file of the repository" tarball_is_complete
else
    skip "the tarball has every file of the repository" "this is no git checkout"
fi

packages_agree() {
    grep -x "Version: *$version" "$top/contrib/skua.spec"
    grep -x "  version: $version" "$top/contrib/conda/recipe.yaml"
}
check "the RPM spec and the conda recipe have this version" packages_agree

report() { # NAME SETTING...
    with_build --sim rocm env "${@:2}" "$top/contrib/verify-hardware" -q -o "$scratch/$1.tar.gz"
}
reports_every_case() {
    report good
    tar -xOf "$scratch/good.tar.gz" skua-report/cases.txt | grep -E 'verified +skua_shm +rocm to rocm +staged'
}
check_output "verify-hardware tries each pairing" '^8 cases, 0 failed' reports_every_case
check_fails "verify-hardware reports a failing GPU" 'FAILED +skua_shm +rocm to rocm' report bad 'SKUA_SIM_FAIL=hipMalloc'
