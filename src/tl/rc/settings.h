#pragma once

#include <ucs/config/parser.h>
#include <ucs/sys/string.h>

#include <cstddef>

#include "base/setting_table.h"

namespace skua::rc {

// The UCX_SKUA_RC_* settings.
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

  static const SettingTable<Options>& table();
};

}  // namespace skua::rc
