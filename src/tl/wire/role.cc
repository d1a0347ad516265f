#include "tl/wire/role.h"

#include <ucs/config/parser.h>

#include <algorithm>
#include <array>

#include "base/ucx/version.h"
#include "tl/wire/domain.h"
#include "tl/wire/marker.h"
#include "tl/wire/ucp_settings.h"

namespace skua::wire {
namespace {

using namespace std::string_view_literals;

constexpr std::uint64_t kRoleBits = 3;

// Worse than TCP's, so that the wire carries messages only where nothing else reaches the peer.
constexpr double kLastResortLatency = 500e-6;

// Better than that of xpmem and of the transport "self".
constexpr double kOutbiddingLatency = 5e-9;

// UCP drops each lane for host memory that has less than a quarter of the best one's bandwidth. With about
// that of cma, the mixed lane drops none that cma would leave, and stays beside a NIC of 400 Gb/s.
constexpr double kMixedBandwidth = 13e9;

// Without these flags UCP picks a lane neither for messages, nor for keepalives, nor for short puts. AM_SHORT
// stays: UCP watches the events only of an interface that has some kind of message.
constexpr std::uint64_t kHostServices =
    UCT_IFACE_FLAG_AM_BCOPY | UCT_IFACE_FLAG_AM_ZCOPY | UCT_IFACE_FLAG_EP_CHECK | UCT_IFACE_FLAG_PUT_SHORT;

// Whether one of UCX's own components has found something to drive here.
bool stock_has(std::string_view name) {
  uct_component_h* components = nullptr;
  unsigned count = 0;
  if (uct_query_components(&components, &count) != UCS_OK) return false;
  const bool found = std::any_of(components, components + count, [&](uct_component_h component) {
    uct_component_attr_t attributes{};
    attributes.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME;
    if (uct_component_query(component, &attributes) != UCS_OK || name != attributes.name) return false;
    attributes.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT;
    return uct_component_query(component, &attributes) == UCS_OK && attributes.md_resource_count != 0;
  });
  uct_release_component_list(components);
  return found;
}

// Without cma the mixed lane would push slower ones out. UCP's old protocols would give it host traffic, and
// so would UCX 1.18, which names no memory types when it asks for costs.
bool host_lanes_have_room() {
  static const bool has_cma = stock_has("cma");
  const UcpSettings settings;
  const auto is_left_out = [&](const char* name) {
    return settings.lists(UCS_CONFIG_ALLOW_LIST_NEGATE, name);
  };
  return has_cma && ucx::runs_since(19) && settings.weighs_protocols() &&
         std::ranges::none_of(std::array{"cma", "sm", "shm"}, is_left_out);
}

}  // namespace

ucs_status_t load(const ucx::Plugin& plugin) noexcept {
  const ucs_status_t status = ucx::load(kMarker);
  return status == UCS_OK ? ucx::load(plugin) : status;
}

Role role_of(const std::string& domain_name) {
  return follows_open_marker(domain_name) ? Role::gpu : Role::all;
}

bool is_named(std::string_view transport) {
  return UcpSettings().lists(UCS_CONFIG_ALLOW_LIST_ALLOW, transport);
}

void take_gpus_from_stock_verbs(std::string_view transport) {
  if (!Settings::read().under_run || !UcpSettings().enables(transport)) return;
  ucs_config_global_list_entry_t* entry = nullptr;
  ucs_list_for_each(entry, &ucs_config_global_list, list) {
    if (entry->table == nullptr || entry->prefix == nullptr || entry->prefix != "IB_"sv) continue;
    for (ucs_config_field_t* field = entry->table; field->name != nullptr; ++field) {
      if (field->name == "GPU_DIRECT_RDMA"sv) field->dfl_value = "no";
    }
  }
}

Offer::Offer(const Domain& domain, const uct_iface_params_t& parameters) : role_(domain.role()) {
  // Only UCP names the features that it wants.
  if ((parameters.field_mask & UCT_IFACE_PARAM_FIELD_FEATURES) == 0) {
    role_ = Role::all;
    return;
  }
  // UCP asks for remote flushes where the program has asked for puts, gets or atomics. Other programs are
  // spared a second key in each rendezvous of host memory.
  const bool one_sided = (parameters.features & UCT_IFACE_FEATURE_FLUSH_REMOTE) != 0;
  wants_atomics_ = (parameters.features & (UCT_IFACE_FEATURE_AMO32 | UCT_IFACE_FEATURE_AMO64)) != 0;
  joins_host_lanes_ = role_ == Role::mixed && one_sided && host_lanes_have_room();
  // skua_run gives Open MPI's windows to UCX, which without a NIC or xpmem emulates their atomics by
  // messages.
  serves_host_atomics_ = joins_host_lanes_ && domain.registry().settings().under_run;
}

void Offer::narrow(uct_iface_attr_t& attributes) const {
  auto& cap = attributes.cap;
  // UCP tells peers of the atomics of one device, or else of all that have the processor's. As a device, a
  // wire would take them from stock's transports.
  cap.flags = (cap.flags & ~UCT_IFACE_FLAG_ATOMIC_DEVICE) | UCT_IFACE_FLAG_ATOMIC_CPU;
  if (role_ == Role::all) return;
  attributes.latency = {kLastResortLatency + attributes.latency.c, 0};
  if (role_ == Role::mixed) {
    narrow_mixed(attributes);
  } else if (wants_atomics_ && (cap.flags & UCT_IFACE_FLAG_INTER_NODE) == 0) {
    // UCP adds a second lane for atomics only if it is quicker than the first. Host memory has no key for it.
    cap.flags &= ~kHostServices;
    attributes.latency.c = kOutbiddingLatency;
    attributes.overhead = 0;
  }
}

void Offer::narrow_mixed(uct_iface_attr_t& attributes) const {
  auto& cap = attributes.cap;
  attributes.bandwidth = {kMixedBandwidth, 0};
  cap.flags &= ~(UCT_IFACE_FLAG_PUT_SHORT | UCT_IFACE_FLAG_PUT_BCOPY | UCT_IFACE_FLAG_GET_BCOPY);
  if (!serves_host_atomics_) cap.atomic32 = cap.atomic64 = {};
  if (!joins_host_lanes_) cap.flags &= ~(UCT_IFACE_FLAG_PUT_ZCOPY | UCT_IFACE_FLAG_GET_ZCOPY);
  // It is the last resort for messages where the lane for GPU memory cannot be.
  if (!joins_host_lanes_ && !wants_atomics_) cap.flags = cap.event_flags = 0;
}

bool Offer::serves(const ucx::CostQuestion& question) const {
  return role_ != Role::mixed || question.local_type == UCS_MEMORY_TYPE_UNKNOWN ||
         is_gpu(question.local_type) != is_gpu(question.remote_type);
}

std::uint64_t name_with_role(std::uint64_t random, Role role) {
  return (random & ~kRoleBits) | static_cast<std::uint64_t>(role);
}

Result<> check_roles(std::uint64_t own_name, std::uint64_t peer_name) {
  const auto own = static_cast<Role>(own_name & kRoleBits);
  const auto peer = static_cast<Role>(peer_name & kRoleBits);
  if (own == peer || own == Role::all || peer == Role::all) return {};
  return fail(UCS_ERR_UNREACHABLE, "it carries another kind of traffic");
}

}  // namespace skua::wire
