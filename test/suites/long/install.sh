#!/bin/bash
# Installations as users make them, each of which must work when its sources and its build are gone.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"
# shellcheck source=test/suites/transfers.bash
source "$top/test/suites/transfers.bash"

limit=3600
name=skua-$(make_variable VERSION)
ucx=$SKUA_DEPS/ucx-1.22 headers=$SKUA_DEPS/gpu-headers
export MAKEFLAGS=-j${SKUA_JOBS:-$(nproc)}

# Runs a command as a user would, with nothing of this checkout on any path but the simulated drivers.
as_user() { env -u UCX_MODULE_DIR -u LD_LIBRARY_PATH -u PKG_CONFIG_PATH PATH=/usr/bin:/bin:/usr/sbin "$@"; }

# ROCm to ROCm by dma-buf over Soft-RoCE, and CUDA to ROCm through shared memory.
does_its_job() { # PREFIX
    local drivers=LD_LIBRARY_PATH=$build/stage/sim/cuda:$build/stage/sim/rocm
    verified default cuda rocm as_user "$drivers" "$1"/bin/skua_{run,perftest}
    verified skua_shm cuda rocm as_user "$drivers" UCX_TLS=skua_shm,skua_cuda,skua_rocm "$1"/bin/skua_{run,perftest}
    with_build --vm env -u UCX_MODULE_DIR "$drivers" UCX_SKUA_KERNEL_CONFIG="$(dmabuf_config)" UCX_TLS=skua_rc,skua_rocm \
        "$1"/bin/skua_{run,perftest} --local -t ucp_am_bw -m rocm -s 10M -n 2 -w 0 --verify --json |
        jq -e '.verified and .bytes.dmabuf == 20971520'
}

# With the flags and the relative paths of the main build, ccache has most objects already.
install_from() { # FOLDER
    mkdir "$1/build"
    (cd "$1/build" && as_user ../configure --quiet --prefix="$1-prefix" --with-ucx="$ucx" --with-cuda="$headers" \
        --with-rocm="$headers" --disable-tests --enable-werror CXX='ccache g++')
    as_user CCACHE_NOHASHDIR=1 make -sC "$1/build" install
    rm -rf "$1"
    does_its_job "$1-prefix"
}

from_tarball() {
    make -sC "$build" dist
    tar -C "$scratch" -xf "$build/$name.tar.gz"
    install_from "$scratch/$name"
}
check "from the release tarball" from_tarball

from_clone() {
    git clone --quiet "file://$top" "$scratch/clone"
    as_user autoreconf --install "$scratch/clone"
    install_from "$scratch/clone"
}
if [[ -e $top/.git ]]; then check "from a clone" from_clone; else skip "from a clone" "this is no git checkout"; fi

check_output "make distcheck" 'archives ready for distribution' \
    as_user make -sC "$build" distcheck DISTCHECK_CONFIGURE_FLAGS='--disable-tests CXXFLAGS=-O0'

# Debian's rpm knows none of the installed packages, so the build's requirements go unchecked.
from_rpm() {
    make -sC "$build" dist
    as_user CCACHE_NOHASHDIR=1 CXX='ccache g++' rpmbuild -tb --nodeps --with werror --define "optflags -O2 -g1" \
        --define "_topdir $scratch/rpm" --define "ucx_prefix $ucx" \
        --define "cuda_prefix $headers" --define "rocm_prefix $headers" "$build/$name.tar.gz"
    mkdir "$scratch/root"
    rpm2cpio "$scratch"/rpm/RPMS/*/"$name"-*.rpm | cpio -idD "$scratch/root"
    rm -rf "$scratch/rpm"
    does_its_job "$scratch/root/usr"
}
if command -v rpmbuild >/dev/null; then check "from the RPM" from_rpm; else skip "from the RPM" "no rpmbuild"; fi
