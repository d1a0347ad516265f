#include "tl/rc/port.h"

#include <endian.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/log.h"

namespace skua::rc {
namespace {

constexpr std::uint8_t kHopLimit = 255;

// By the bit that is set in active_speed, from SDR to NDR.
struct Speed {
  double lane_gbit;
  double latency_us;
};
constexpr Speed kSpeeds[] = {{2, 5},      {4, 2.5},  {8, 1.3},  {10, 0.7},
                             {13.6, 0.7}, {25, 0.6}, {50, 0.6}, {100, 0.6}};
constexpr int kLanes[] = {1, 4, 8, 12, 2};  // by the bit that is set in active_width
constexpr double kPayloadShare = 0.96;      // of a link's bytes, with full packets
constexpr double kEthernetLatency = 0.2e-6;

template <class Item, std::size_t Count>
const Item& by_bit(const Item (&table)[Count], unsigned bits) {
  const auto bit = static_cast<std::size_t>(std::countr_zero(bits));
  return table[bit < Count ? bit : 0];
}

Error no_such_gid(const std::vector<host::Gid>& gids) {
  std::string valid = "auto";
  for (const host::Gid& gid : gids)
    valid += fmt::format(", {} ({})", gid.index, host::to_string(gid.address));
  return fail(UCS_ERR_INVALID_PARAM, "UCX_SKUA_RC_GID_INDEX names no GID; give one of {}", valid);
}

}  // namespace

std::vector<std::string> Port::usable_names(Device& device) {
  std::vector<std::string> names;
  for (unsigned number = 1; number <= device.limits().phys_port_cnt; ++number) {
    Port port(device, number);
    port.options_.gid_index = UCS_ULUNITS_AUTO;
    port.options_.partition = UCS_HEXUNITS_AUTO;
    if (const Result<> usable = port.query(); usable) {
      names.push_back(port.name());
    } else {
      log::debug("{} is left out: {}", port.name(), usable.error().message);
    }
  }
  return names;
}

Result<Port> Port::open(Device& device, const std::string& name, const Options& options) {
  for (unsigned number = 1; number <= device.limits().phys_port_cnt; ++number) {
    Port port(device, number);
    if (port.name() != name) continue;
    port.options_ = options;
    if (const Result<> usable = port.query(); !usable) {
      return fail(usable.error().status, "cannot use {}: {}", name, usable.error().message);
    }
    return port;
  }
  return fail(UCS_ERR_NO_DEVICE, "{} is not a port of {}", name, device.name());
}

std::string Port::name() const { return fmt::format("{}:{}", device_->name(), number_); }

Result<> Port::query() {
  SKUA_TRY(checked(ibv_query_port(device_->context(), number_, &attributes_), "ibv_query_port"));
  if (attributes_.state != IBV_PORT_ACTIVE) {
    return fail(UCS_ERR_NO_DEVICE, "its state is {}", ibv_port_state_str(attributes_.state));
  }
  SKUA_TRY(choose_partition());
  return choose_address();
}

// On a shared fabric the first key may be the default partition's, whose limited members cannot talk.
Result<> Port::choose_partition() {
  const bool any = options_.partition == UCS_HEXUNITS_AUTO;
  std::string valid = "auto";
  address_.partition = 0;
  for (std::uint16_t index = 0; index < attributes_.pkey_tbl_len && address_.partition < kFullMember;
       ++index) {
    __be16 entry = 0;
    SKUA_TRY(checked(ibv_query_pkey(device_->context(), number_, index, &entry), "ibv_query_pkey"));
    const std::uint16_t key = be16toh(entry);
    if ((key & ~kFullMember) == 0) continue;
    valid += fmt::format(", {:#x}", key);
    const bool wanted = any || (options_.partition | kFullMember) == (unsigned{key} | kFullMember);
    if (!wanted || (address_.partition != 0 && key < kFullMember)) continue;
    address_.partition = key;
    partition_index_ = index;
  }
  if (address_.partition != 0) return {};
  if (any) return fail(UCS_ERR_NO_DEVICE, "it is in no partition");
  return fail(UCS_ERR_INVALID_PARAM, "UCX_SKUA_RC_PKEY names no partition; give one of {}", valid);
}

Result<std::vector<host::Gid>> Port::read_gids() const {
  std::vector<ibv_gid_entry> entries(std::size_t(attributes_.gid_tbl_len) * device_->limits().phys_port_cnt);
  const ssize_t count = ibv_query_gid_table(device_->context(), entries.data(), entries.size(), 0);
  if (count < 0) return verbs_failure("ibv_query_gid_table", static_cast<int>(-count));
  std::vector<host::Gid> gids;
  for (const ibv_gid_entry& entry : std::span(entries).first(count)) {
    host::Gid gid{static_cast<int>(entry.gid_index), {}, entry.gid_type == IBV_GID_TYPE_ROCE_V2};
    std::ranges::copy(entry.gid.raw, gid.address.begin());
    if (entry.port_num == number_ && host::kind_of(gid.address) != host::GidKind::hole) gids.push_back(gid);
  }
  return gids;
}

Result<> Port::choose_address() {
  const auto gids = read_gids();
  SKUA_TRY(gids);
  auto gid = host::choose_gid(*gids);
  if (!gid) return fail(UCS_ERR_NO_DEVICE, "it has no GID; give its network interface an address");
  if (options_.gid_index != UCS_ULUNITS_AUTO) {
    const auto named = std::ranges::find_if(
        *gids, [&](const host::Gid& known) { return std::size_t(known.index) == options_.gid_index; });
    if (named == gids->end()) return no_such_gid(*gids);
    gid = *named;
  }
  address_.gid = gid->address;
  if (attributes_.link_layer == IBV_LINK_LAYER_ETHERNET) {
    address_.network = gid->roce_v2 ? Network::roce_v2 : Network::roce_v1;
    ibv_gid_entry entry{};
    if (gid->roce_v2 && ibv_query_gid_ex(device_->context(), number_, gid->index, &entry, 0) == 0) {
      network_interface_ = entry.ndev_ifindex;
    }
  } else {
    address_.lid = attributes_.lid;
  }
  return {};
}

double Port::bandwidth() const {
  const double gbit =
      by_bit(kSpeeds, attributes_.active_speed).lane_gbit * by_bit(kLanes, attributes_.active_width);
  return std::min(gbit * 1e9 / 8 * kPayloadShare, device_->pci_bandwidth());
}

double Port::latency() const {
  return by_bit(kSpeeds, attributes_.active_speed).latency_us * 1e-6 +
         (address_.network == Network::infiniband ? 0 : kEthernetLatency);
}

Result<ibv_ah_attr> Port::path_to(const PortAddress& peer) const {
  SKUA_TRY(address_.reaches(peer));
  ibv_ah_attr path{};
  path.port_num = number_;
  path.dlid = peer.lid;
  path.sl = options_.service_level;
  if (address_.network == Network::infiniband && (attributes_.flags & IBV_QPF_GRH_REQUIRED) == 0) return path;

  // A GID may come back under another index after its link was down.
  const auto gids = read_gids();
  SKUA_TRY(gids);
  const auto own = std::ranges::find_if(*gids, [&](const host::Gid& gid) {
    return gid.address == address_.gid && gid.roce_v2 == (address_.network == Network::roce_v2);
  });
  if (own == gids->end()) return fail(UCS_ERR_UNREACHABLE, "the port has lost its GID; is its link down?");
  path.is_global = 1;
  std::ranges::copy(peer.gid, path.grh.dgid.raw);
  path.grh.sgid_index = own->index;
  path.grh.hop_limit = kHopLimit;
  path.grh.traffic_class = options_.traffic_class;
  return path;
}

Error Port::between(const PortAddress& peer, const Error& error) const {
  return fail(error.status, "the skua_rc connection from {}, {}, to {} failed: {}", name(),
              address_.describe(), peer.describe(), error.message);
}

}  // namespace skua::rc
