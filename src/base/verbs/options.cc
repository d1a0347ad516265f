#include "base/verbs/options.h"

#include <string>

#include "base/log.h"

namespace skua::verbs {
namespace {

Syntax<std::size_t> or_auto(const Syntax<std::size_t>& plain) {
  return syntax::or_auto(plain, Options::kAuto);
}
Syntax<std::size_t> gid_indices() { return or_auto(syntax::number(0, 255)); }
Syntax<std::size_t> partitions() { return or_auto(syntax::hex(0xffff)); }
Syntax<std::size_t> service_levels() { return or_auto(syntax::number(0, 15)); }
Syntax<std::size_t> traffic_classes() { return or_auto(syntax::number(0, 255)); }
Syntax<std::size_t> path_counts() { return or_auto(syntax::number(1, 16)); }

// Through UCX's parser, which reads its configuration files too. Empty if it is not set.
std::string site_setting(const char* prefix, const char* name) {
  ucs_config_field_t table[] = {{name, "", "", 0, UCS_CONFIG_TYPE_STRING}, {}};
  ucs_config_global_list_entry_t entry{};
  entry.name = "skua";
  entry.prefix = prefix;
  entry.table = table;
  entry.size = sizeof(char*);
  char* text = nullptr;
  if (ucs_config_parser_fill_opts(&text, &entry, UCS_DEFAULT_ENV_PREFIX, 0) != UCS_OK) return {};
  std::string value = unquoted(text);
  ucs_config_parser_release_opts(&text, table);
  return value;
}

// As in UCX, the setting of one transport outranks that of its family.
void inherit(unsigned& value, const char* name, const Syntax<std::size_t>& syntax) {
  for (const char* prefix : {"RC_MLX5_", "RC_VERBS_", "RC_", "IB_"}) {
    if (value != Options::kAuto) return;
    const std::string text = site_setting(prefix, name);
    if (text.empty()) continue;
    if (const auto parsed = syntax.parse(text)) {
      value = *parsed;
    } else if (const std::string setting = fmt::format("UCX_{}{}={:.200}", prefix, name, text);
               log::first_time(setting)) {
      log::warn("skua_rc cannot follow {}; give {}", setting, syntax.accepted);
    }
  }
}

void inherit(ucs_on_off_auto_value_t& value, const char* name) {
  if (value != UCS_CONFIG_AUTO) return;
  const std::string text = site_setting("IB_", name);
  if (const auto wanted = text == "try" ? true : syntax::boolean().parse(text))
    value = *wanted ? UCS_CONFIG_ON : UCS_CONFIG_OFF;
}

}  // namespace

const SettingTable<Options>& Options::table() {
  static const auto& table = *new SettingTable<Options>{
      {"RC_GID_INDEX", "auto", &Options::gid_index, gid_indices(),
       "The port's GID to use. auto follows UCX_IB_GID_INDEX, and without that tries the GIDs in turn:\n"
       "RoCE v2 with a routable address (IPv4 before IPv6), then link-local v2."},
      {"RC_PKEY", "auto", &Options::partition, partitions(),
       "The InfiniBand partition's key, such as 0x7fff. auto follows UCX_IB_PKEY, and without that takes\n"
       "the first of which the port is a full member."},
      {"RC_SL", "auto", &Options::service_level, service_levels(),
       "The service level. auto follows UCX_IB_SL, and without that is 0."},
      {"RC_TRAFFIC_CLASS", "auto", &Options::traffic_class, traffic_classes(),
       "The traffic class; on RoCE v2, four times the DSCP value. auto follows UCX_IB_TRAFFIC_CLASS, and\n"
       "without that does as UCX: on RoCE v2 the port's global class, else 106."},
      {"RC_NUM_PATHS", "auto", &Options::paths, path_counts(),
       "Queue pairs that UCP may use to one peer on one port. auto follows UCX_IB_NUM_PATHS, and without\n"
       "that is the number of a bond's members, or 2 from NDR on."},
      {"RC_READ_DEPTH", "auto", &Options::read_depth, or_auto(syntax::number(0, 128)),
       "Reads that one peer may have in flight here. auto is 4, or 1 on a NIC with few responder slots.\n"
       "With 0, this side answers each read with a write."},
      {"RC_RECEIVE_BUFFERS", "512", &Options::receive_buffers, syntax::number(16, 32768),
       "Receive buffers of 8 KiB that a worker starts with on a port. One sender may fill a quarter."},
      {"RC_MAX_RECEIVE_BUFFERS", "auto", &Options::max_receive_buffers, or_auto(syntax::number(16, 1 << 20)),
       "How many they may become as peers connect. auto is 32 times RC_RECEIVE_BUFFERS."},
      {"RC_TIMEOUT", "8s", &Options::timeout, syntax::seconds(0.1, 3600),
       "How long a peer's NIC may be silent before its connection moves to another rail, or fails.\n"
       "Connecting may take twice as long."},
      {"RC_RELAXED_ORDERING", "auto", &Options::relaxed_ordering, syntax::on_off_auto(),
       "Let the NIC reorder its PCIe writes to registered memory. Flush and fence then cost two more work\n"
       "requests. auto follows UCX_IB_PCI_RELAXED_ORDERING, and without that means on AMD processors."},
      {"RC_DATA_DIRECT", "auto", &Options::data_direct, syntax::on_off_auto(),
       "Reach a GPU through the Data Direct function of a ConnectX-8 that sits beside it. auto follows\n"
       "UCX_IB_DIRECT_NIC, and without that is on."},
      {"RC_CACHE_ENTRIES", "1024", &Options::cache_entries, syntax::number(0, 1000000),
       "Idle GPU registrations that are kept for each NIC."}};
  return table;
}

Options Options::with_site_settings() const {
  Options options = *this;
  inherit(options.gid_index, "GID_INDEX", gid_indices());
  inherit(options.partition, "PKEY", partitions());
  inherit(options.service_level, "SL", service_levels());
  inherit(options.traffic_class, "TRAFFIC_CLASS", traffic_classes());
  inherit(options.paths, "NUM_PATHS", path_counts());
  inherit(options.relaxed_ordering, "PCI_RELAXED_ORDERING");
  inherit(options.data_direct, "DIRECT_NIC");
  return options;
}

}  // namespace skua::verbs
