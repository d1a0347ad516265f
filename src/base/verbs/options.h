#pragma once

#include <cstddef>

#include "base/setting_table.h"

namespace skua::verbs {

// The UCX_SKUA_RC_* settings.
struct Options {
  static constexpr unsigned kAuto = ~0U;

  unsigned gid_index;
  unsigned partition;
  unsigned service_level;
  unsigned traffic_class;
  unsigned paths;
  unsigned read_depth;
  unsigned receive_buffers;
  unsigned max_receive_buffers;
  double timeout;  // in seconds
  ucs_on_off_auto_value_t relaxed_ordering;
  ucs_on_off_auto_value_t data_direct;
  std::size_t cache_entries;

  static const SettingTable<Options>& table();

  // Gives each setting that is `auto` the value that the site has set for UCX's own verbs transports.
  Options with_site_settings() const;
};

}  // namespace skua::verbs
