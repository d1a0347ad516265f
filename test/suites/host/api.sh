#!/bin/bash
# libskua: its interface, and a program that is built against an installed copy.
# shellcheck source=test/suites/lib.sh
source "$(dirname "$0")/../lib.sh"

check_gtest "the C interface" with_build --sim cuda,rocm env -u UCX_MODULE_DIR "$build/api_test" --gtest_filter='Api.*'

exports_its_header() {
    diff <(grep -oE '\bskua_[a-z_]+\(' "$top/src/api/skua.h" | sed 's/(/@@SKUA_0.1/' | sort -u) \
        <(nm -D --defined-only --extern-only "$build/stage/lib/libskua.so.0" | awk '$2 != "A" { print $3 }' | sort)
}
check "it exports the header's functions, versioned, and nothing else" exports_its_header

# Nothing but the installation and UCX is on any path.
installed=$scratch/root$(make_variable libdir)
compile() { # SOURCE
    local flags
    read -ra flags <<<"$(PKG_CONFIG_SYSROOT_DIR=$scratch/root PKG_CONFIG_PATH=$installed/pkgconfig \
        pkg-config --cflags --libs skua) $(pkg-config --cflags --libs ucx) $(make_variable LDFLAGS)"
    cc -std=c99 -Wall -Werror "$1" -Wl,--as-needed "${flags[@]}" \
        "-Wl,-rpath,$installed:$(make_variable ucx_libdir)" -o "$scratch/program"
}
bare() { env -i "LD_LIBRARY_PATH=$build/stage/sim/rocm" "$scratch/program" "$@"; }

example() {
    make -sC "$build" install DESTDIR="$scratch/root"
    compile "$top/examples/explain_route.c"
    bare rocm
}
check_output "the example runs from an installation, with no environment" \
    "^skua $(make_variable VERSION), route: staged" example

linking_is_enough() {
    cat >"$scratch/silent.c" <<'END'
#include <ucp/api/ucp.h>
int main(void) {
  const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
  ucp_context_h context;
  if (ucp_init(&params, NULL, &context) != UCS_OK) return 1;
  ucp_context_print_info(context, stdout);
  ucp_cleanup(context);
}
END
    compile "$scratch/silent.c"
    bare
}
check_output "a program that calls nothing of it gets the plugins" 'skua_shm' linking_is_enough

damaged_plugin() {
    compile "$top/examples/explain_route.c"
    : >"$installed/skua/libuct_skuashm.so.0"
    bare host
}
check_fails "a plugin that does not load is an error" 'plugins are not loaded' damaged_plugin
