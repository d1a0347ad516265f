#include "tl/rc/settings.h"

namespace skua::rc {
namespace {

Result<> within(const char* name, double value, double least, double most, const char* unit = "") {
  if (value >= least && value <= most) return {};
  return fail(UCS_ERR_INVALID_PARAM, "UCX_SKUA_RC_{0} is out of range; give {1}{3} to {2}{3}", name, least,
              most, unit);
}

}  // namespace

ucs_config_field_t Options::table[] = {
    {"GID_INDEX", "auto",
     "The port's GID to use. auto prefers RoCE v2 with a routable address (IPv4 before IPv6),\n"
     "then link-local v2, then v1.",
     offsetof(Options, gid_index), UCS_CONFIG_TYPE_ULUNITS},
    {"PKEY", "auto",
     "The InfiniBand partition's key, such as 0x7fff. auto takes the first of which the port is a full "
     "member.",
     offsetof(Options, partition), UCS_CONFIG_TYPE_HEX},
    {"SL", "0", "The service level (0 to 15).", offsetof(Options, service_level), UCS_CONFIG_TYPE_UINT},
    {"TRAFFIC_CLASS", "0", "The traffic class (0 to 255); on RoCE v2, four times the DSCP value.",
     offsetof(Options, traffic_class), UCS_CONFIG_TYPE_UINT},
    {"READ_DEPTH", "4",
     "Reads and atomics in flight on one connection (1 to 128). Peers agree on the lower value.",
     offsetof(Options, read_depth), UCS_CONFIG_TYPE_UINT},
    {"RECEIVE_BUFFERS", "512",
     "Buffers of 8 KiB in a worker's shared receive queue (16 to 32768). One sender may fill a quarter.",
     offsetof(Options, receive_buffers), UCS_CONFIG_TYPE_UINT},
    {"TIMEOUT", "8s",
     "How long a peer's NIC may be silent before its endpoints fail (0.1s to 3600s).\n"
     "Connecting may take twice as long.",
     offsetof(Options, timeout), UCS_CONFIG_TYPE_TIME},
    {"RELAXED_ORDERING", "auto",
     "Let the NIC reorder its PCIe writes to registered memory. Flush and fence then read behind\n"
     "the writes. auto turns it on with AMD processors, which are slow without it.",
     offsetof(Options, relaxed_ordering), UCS_CONFIG_TYPE_ON_OFF_AUTO},
    {"CACHE_ENTRIES", "1024", "Idle GPU registrations that are kept for each NIC.",
     offsetof(Options, cache_entries), UCS_CONFIG_TYPE_ULUNITS},
    {}};

Result<Options> Options::read() {
  ucs_config_global_list_entry_t entry{};
  entry.name = "skua_rc";
  entry.prefix = "SKUA_RC_";
  entry.table = table;
  entry.size = sizeof(Options);
  Options options{};
  const ucs_status_t status = ucs_config_parser_fill_opts(&options, &entry, UCS_DEFAULT_ENV_PREFIX, 0);
  if (status != UCS_OK) {
    return fail(status, "a UCX_SKUA_RC_* setting is not valid; `ucx_info -f` describes them");
  }
  return options;
}

Result<> Options::validate() const {
  SKUA_TRY(within("SL", service_level, 0, 15));
  SKUA_TRY(within("TRAFFIC_CLASS", traffic_class, 0, 255));
  SKUA_TRY(within("READ_DEPTH", read_depth, 1, 128));
  SKUA_TRY(within("RECEIVE_BUFFERS", receive_buffers, 16, 32768));
  SKUA_TRY(within("CACHE_ENTRIES", static_cast<double>(cache_entries), 0, 1000000));
  return within("TIMEOUT", timeout, 0.1, 3600, "s");
}

}  // namespace skua::rc
