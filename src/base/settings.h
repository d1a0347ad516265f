#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "base/result.h"
#include "base/route.h"

namespace skua {

// The UCX_SKUA_* settings that are not one transport's own.
struct Settings {
  std::vector<Route> routes{Route::dmabuf, Route::peermem, Route::staged};
  std::string kernel_config;
  bool force_dmabuf = false;
  std::size_t stage_bytes = 0;
  bool stats = false;

  bool allows(Route route) const;

  // From the environment and UCX's configuration files, as they are now.
  static Result<Settings> read();

  // Makes `ucx_info -f` list the table. Calls after the first do nothing.
  static void publish();
};

}  // namespace skua
