#include "tl/rc/settings.h"

namespace skua::rc {

const SettingTable<Options>& Options::table() {
  static const auto& table = *new SettingTable<Options>{
      {"RC_GID_INDEX", "auto", &Options::gid_index, syntax::or_auto(syntax::number(0, 255), UCS_ULUNITS_AUTO),
       "The port's GID to use. auto prefers RoCE v2 with a routable address (IPv4 before IPv6),\n"
       "then link-local v2, then v1."},
      {"RC_PKEY", "auto", &Options::partition, syntax::or_auto(syntax::hex(0xffff), UCS_HEXUNITS_AUTO),
       "The InfiniBand partition's key, such as 0x7fff. auto takes the first of which the port is a full "
       "member."},
      {"RC_SL", "0", &Options::service_level, syntax::number(0, 15), "The service level."},
      {"RC_TRAFFIC_CLASS", "0", &Options::traffic_class, syntax::number(0, 255),
       "The traffic class; on RoCE v2, four times the DSCP value."},
      {"RC_READ_DEPTH", "4", &Options::read_depth, syntax::number(1, 128),
       "Reads and atomics in flight on one connection. Peers agree on the lower value."},
      {"RC_RECEIVE_BUFFERS", "512", &Options::receive_buffers, syntax::number(16, 32768),
       "Buffers of 8 KiB in a worker's shared receive queue. One sender may fill a quarter."},
      {"RC_TIMEOUT", "8s", &Options::timeout, syntax::seconds(0.1, 3600),
       "How long a peer's NIC may be silent before its endpoints fail.\n"
       "Connecting may take twice as long."},
      {"RC_RELAXED_ORDERING", "auto", &Options::relaxed_ordering, syntax::on_off_auto(),
       "Let the NIC reorder its PCIe writes to registered memory. Flush and fence then read behind\n"
       "the writes. auto turns it on with AMD processors, which are slow without it."},
      {"RC_CACHE_ENTRIES", "1024", &Options::cache_entries, syntax::number(0, 1000000),
       "Idle GPU registrations that are kept for each NIC."}};
  return table;
}

}  // namespace skua::rc
