#!/bin/bash
# The commands in docs/install.md, and what configure says of headers that are too old.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"

tree=$scratch/skua
mkdir "$tree"
tar -C "$top" -c Makefile.am configure.ac LICENSE m4 src bench test docs contrib | tar -C "$tree" -x

# Only the two folders in /opt are replaced. With the main build's compiler and flags, ccache has most objects.
follows_the_recipe() {
    # shellcheck disable=SC2016 # Markdown's fences
    sed -n '/^```sh/,/^```$/{/^```/!p;/^```$/q}' "$top/docs/install.md" |
        sed "s|/opt/ucx|$SKUA_DEPS/ucx-1.22|g; s|/opt/skua|$scratch/prefix|g" >"$scratch/recipe"
    cd "$tree"
    env -u UCX_MODULE_DIR -u LD_LIBRARY_PATH -u PKG_CONFIG_PATH PATH=/usr/bin:/bin:/usr/sbin \
        CC='ccache gcc' CXX='ccache g++' WERROR=-Werror CCACHE_NOHASHDIR=1 bash -ex "$scratch/recipe"
    [[ -x $scratch/prefix/bin/skua_info ]]
}
limit=900 check_output "the recipe builds and installs" 'skua_rocm +(yes|no \(.*--with-rocm=DIR\))' follows_the_recipe

# The headers that the build uses, less one name.
configure_without() { # OPTION HEADER NAME
    local old=$scratch/old-$1/include
    mkdir -p "$old" "$scratch/build-$1"
    cp -rL "$(dirname "$(find -L "$SKUA_DEPS/gpu-headers" -name "$2" | sed 's|/hsa/|/|;q')")"/. "$old"
    find "$old" -name "$2" -exec sed -i "s/\\b$3\\b/renamed/g" {} +
    cd "$scratch/build-$1"
    "$top/configure" --quiet --with-ucx="$SKUA_DEPS/ucx-1.22" "--with-$1=${old%/*}"
}
limit=300
check_fails "configure names what old HSA headers lack" 'too old: it lacks hsa_amd_vmem_unmap; .*--with-rocm=DIR' \
    configure_without rocm hsa_ext_amd.h hsa_amd_vmem_unmap
check_fails "configure names what old CUDA headers lack" 'too old: it lacks cuMemGetHandleForAddressRange; .*--with-cuda=DIR' \
    configure_without cuda cuda.h cuMemGetHandleForAddressRange
