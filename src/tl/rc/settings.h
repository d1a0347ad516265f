#pragma once

#include <ucs/config/parser.h>
#include <ucs/sys/string.h>

#include <cstddef>

#include "base/result.h"

namespace skua::rc {

// The UCX_SKUA_RC_* settings, as UCX's parser fills them in.
struct Options {
  unsigned long gid_index;  // or UCS_ULUNITS_AUTO
  unsigned partition;       // or UCS_HEXUNITS_AUTO
  unsigned service_level;
  unsigned traffic_class;
  unsigned read_depth;
  unsigned receive_buffers;
  double timeout;  // in seconds
  ucs_on_off_auto_value_t relaxed_ordering;
  std::size_t cache_entries;

  static ucs_config_field_t table[];

  // For a domain, to which UCX gives no transport settings.
  static Result<Options> read();

  Result<> validate() const;
};

}  // namespace skua::rc
