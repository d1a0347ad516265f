#include "base/verbs/port.h"

#include <endian.h>
#include <net/if.h>
#include <ucs/sys/sock.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <fstream>
#include <span>

#include "base/log.h"

namespace skua::verbs {
namespace {

constexpr std::uint8_t kHopLimit = 255;
constexpr unsigned kUcxTrafficClass = 106;  // DSCP 26, with ECN
constexpr std::size_t kMostGids = 4;

// By the bit that is set in active_speed, from SDR to XDR.
struct Speed {
  double lane_gbit;
  double latency_us;
};
constexpr Speed kSpeeds[] = {{2, 5},    {4, 2.5},  {8, 1.3},   {10, 0.7}, {13.6, 0.7},
                             {25, 0.6}, {50, 0.6}, {100, 0.6}, {200, 0.6}};
constexpr unsigned kNdr = 128;
constexpr int kLanes[] = {1, 4, 8, 12, 2};  // by the bit that is set in active_width
constexpr double kPayloadShare = 0.96;      // of a link's bytes, with full packets
constexpr double kEthernetLatency = 0.2e-6;

template <class Item, std::size_t Count>
const Item& by_bit(const Item (&table)[Count], unsigned bits) {
  const auto bit = static_cast<std::size_t>(std::countr_zero(bits));
  return table[bit < Count ? bit : 0];
}

// Speeds above NDR do not fit active_speed. Older headers lack the wider field.
template <class Attributes>
unsigned speed_in(const Attributes& attributes) {
  if constexpr (requires { attributes.active_speed_ex; }) {
    if (attributes.active_speed_ex != 0) return attributes.active_speed_ex;
  }
  return attributes.active_speed;
}

Error no_such_gid(const std::vector<host::Gid>& gids) {
  std::string valid = "auto";
  for (const host::Gid& gid : gids)
    valid += fmt::format(", {} ({})", gid.index, host::to_string(gid.address));
  return fail(UCS_ERR_INVALID_PARAM, "UCX_SKUA_RC_GID_INDEX or UCX_IB_GID_INDEX names no GID; give one of {}",
              valid);
}

}  // namespace

std::vector<std::string> Port::usable_names(const Device& device) {
  std::vector<std::string> names;
  for (unsigned number = 1; number <= device.limits().phys_port_cnt; ++number) {
    Port port(device, number);
    port.options_.gid_index = port.options_.partition = Options::kAuto;
    if (const Result<> usable = port.query(); usable) {
      names.push_back(port.name());
    } else {
      log::debug("{} is left out: {}", port.name(), usable.error().message);
    }
  }
  return names;
}

Result<Port> Port::open(const Device& device, const std::string& name, const Options& options) {
  for (unsigned number = 1; number <= device.limits().phys_port_cnt; ++number) {
    Port port(device, number);
    if (port.name() != name) continue;
    Options& own = port.options_ = options;
    if (const Result<> usable = port.query(); !usable) {
      return fail(usable.error().status, "cannot use {}: {}", name, usable.error().message);
    }
    if (own.service_level == Options::kAuto) own.service_level = 0;
    if (own.traffic_class == Options::kAuto) own.traffic_class = port.usual_traffic_class();
    if (own.paths == Options::kAuto) own.paths = port.usual_paths();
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
  return choose_gids();
}

// On a shared fabric the first key may be the default partition's, whose limited members cannot talk.
Result<> Port::choose_partition() {
  const bool any = options_.partition == Options::kAuto;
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
  return fail(UCS_ERR_INVALID_PARAM, "UCX_SKUA_RC_PKEY or UCX_IB_PKEY names no partition; give one of {}",
              valid);
}

Result<std::vector<Port::Gid>> Port::read_gids() const {
  std::vector<ibv_gid_entry> entries(std::size_t(attributes_.gid_tbl_len) * device_->limits().phys_port_cnt);
  const ssize_t count = ibv_query_gid_table(device_->context(), entries.data(), entries.size(), 0);
  if (count < 0) return failure("ibv_query_gid_table", static_cast<int>(-count));
  std::vector<Gid> gids;
  for (const ibv_gid_entry& entry : std::span(entries).first(count)) {
    const bool roce_v2 = entry.gid_type == IBV_GID_TYPE_ROCE_V2;
    Gid gid{{static_cast<int>(entry.gid_index), {}, roce_v2}, roce_v2 ? entry.ndev_ifindex : 0};
    std::ranges::copy(entry.gid.raw, gid.address.begin());
    if (entry.port_num == number_ && host::kind_of(gid.address) != host::GidKind::hole) gids.push_back(gid);
  }
  return gids;
}

Result<> Port::choose_gids() {
  auto gids = read_gids();
  SKUA_TRY(gids);
  gids_ = std::move(*gids);
  if (gids_.empty()) return fail(UCS_ERR_NO_DEVICE, "it has no GID; give its network interface an address");
  std::vector<host::Gid> left(gids_.begin(), gids_.end());
  if (options_.gid_index != Options::kAuto) {
    const auto named = std::ranges::find(left, static_cast<int>(options_.gid_index), &host::Gid::index);
    if (named == left.end()) return no_such_gid(left);
    left = {*named};
  }
  address_.network = Network::infiniband;
  for (std::optional<host::Gid> best; address_.gids.size() < kMostGids && (best = host::choose_gid(left));) {
    address_.gids.push_back(best->address);
    if (attributes_.link_layer == IBV_LINK_LAYER_ETHERNET)
      address_.network = best->roce_v2 ? Network::roce_v2 : Network::roce_v1;
    // Only on RoCE v2 does another GID lead anywhere else.
    std::erase_if(left, [&](const host::Gid& gid) { return !gid.roce_v2 || gid.address == best->address; });
  }
  if (address_.network == Network::infiniband) address_.lid = attributes_.lid;
  return {};
}

unsigned Port::network_interface(const host::GidAddress& gid) const {
  const auto own =
      std::ranges::find_if(gids_, [&](const Gid& it) { return it.roce_v2 && it.address == gid; });
  return own != gids_.end() ? own->network_interface : 0;
}

// A lossless fabric that is set up for UCX takes other classes for lossy.
unsigned Port::usual_traffic_class() const {
  if (address_.network != Network::roce_v2) return 0;
  std::string line;
  std::ifstream file(fmt::format("{}/tc/{}/traffic_class", device_->context()->device->ibdev_path, number_));
  unsigned global = 0;
  const bool set = std::getline(file, line) && std::sscanf(line.c_str(), "Global tclass=%u", &global) == 1;
  return set && global <= UINT8_MAX ? global : kUcxTrafficClass;
}

// One queue pair uses one member of a bond, and does not fill an NDR port.
unsigned Port::usual_paths() const {
  char name[IF_NAMESIZE];
  const unsigned interface = network_interface(address_.gids.front());
  const bool named = interface != 0 && if_indextoname(interface, name) != nullptr;
  return std::max(named ? ucs_netif_bond_ad_num_ports(name) : 1, speed() >= kNdr ? 2U : 1U);
}

unsigned Port::speed() const { return speed_in(attributes_); }

double Port::bandwidth() const {
  return by_bit(kSpeeds, speed()).lane_gbit * by_bit(kLanes, attributes_.active_width) * 1e9 / 8 *
         kPayloadShare;
}

double Port::latency() const {
  return by_bit(kSpeeds, speed()).latency_us * 1e-6 +
         (address_.network == Network::infiniband ? 0 : kEthernetLatency);
}

Result<ibv_ah_attr> Port::address_vector(const Path& path, unsigned flow) const {
  ibv_ah_attr vector{};
  vector.port_num = number_;
  vector.dlid = path.lid;
  vector.sl = options_.service_level;
  if (address_.network == Network::infiniband && (attributes_.flags & IBV_QPF_GRH_REQUIRED) == 0)
    return vector;

  // A GID may come back under another index after its link was down.
  const auto gids = read_gids();
  SKUA_TRY(gids);
  const auto own = std::ranges::find_if(*gids, [&](const Gid& gid) {
    return gid.address == path.source && gid.roce_v2 == (address_.network == Network::roce_v2);
  });
  if (own == gids->end()) return fail(UCS_ERR_UNREACHABLE, "the port has lost its GID; is its link down?");
  vector.is_global = 1;
  std::ranges::copy(path.destination, vector.grh.dgid.raw);
  vector.grh.sgid_index = own->index;
  vector.grh.hop_limit = kHopLimit;
  vector.grh.traffic_class = options_.traffic_class;
  // With a label of 0 the driver picks the UDP port from the queue pairs' numbers.
  if (address_.network == Network::roce_v2 && paths() > 1) vector.grh.flow_label = 1 + flow;
  return vector;
}

}  // namespace skua::verbs
