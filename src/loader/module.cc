#include <ucs/type/status.h>

#include "loader/preload.h"

// All that UCX sees of a plugin. Each UCX in the process calls this, and the return address tells which.
extern "C" ucs_status_t ucs_module_global_init() {
  skua_preload_load_one(SKUA_PLUGIN, __builtin_return_address(0));
  return UCS_OK;  // an error has been logged
}
