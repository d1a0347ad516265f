#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "base/result.h"
#include "base/route.h"

namespace skua {

// The UCX_SKUA_* settings that are not one transport's own.
struct Settings {
  std::vector<Route> routes{Route::ipc, Route::relay, Route::dmabuf, Route::peermem, Route::staged};
  std::string kernel_config;
  bool force_dmabuf = false;
  std::size_t stage_bytes = std::size_t{32} << 20;
  std::size_t relay_bytes = std::size_t{64} << 20;  // of GPU memory, per worker
  std::size_t ipc_mappings = 8192;                  // of peers' allocations, per worker
  bool responder_thread = true;
  bool copy_kernel = true;
  std::string shm_dir;  // where skua_shm's sockets lie; empty for the abstract namespace
  bool under_run = false;
  bool stats = false;

  bool allows(Route route) const;

  // From the environment and UCX's configuration files, as they are now. A bad value is logged once, and
  // takes its default.
  static Settings read();

  // Makes `ucx_info -f` list the table. Calls after the first do nothing.
  static void publish();
};

}  // namespace skua
