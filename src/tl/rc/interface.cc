// How an interface is opened, and what it tells UCX. progress.cc has its connections and completions.
#include "tl/rc/interface.h"

#include <algorithm>

#include "base/log.h"
#include "base/random.h"
#include "tl/rc/endpoint.h"

namespace skua::rc {
namespace {

constexpr std::size_t kMaxTransfer = std::size_t{1} << 30;
constexpr std::size_t kLeastPool = std::size_t{64} << 10;
constexpr std::size_t kPciPayload = 512;

// UCP stripes over the lanes that have a quarter of the best bandwidth, such as stock's on the same port.
constexpr double kOverStockVerbs = 4.5;

// In seconds. No NIC was at hand to measure the first four: they are of the order that UCX uses for verbs.
constexpr double kPostCost = 75e-9;
constexpr double kCopyCost = 5e-9;
constexpr double kCompletionCost = 20e-9;
constexpr double kFetchLatency = 350e-9;
constexpr double kBlockingGpuCopy = 10e-6;

std::uint64_t identity_of(uct_worker_h worker) {
  static const std::uint64_t process = random_bits();
  return process ^ reinterpret_cast<std::uintptr_t>(worker);
}

template <class Address>
Result<Address> decode(const void* bytes, std::optional<std::size_t> length) {
  if (bytes == nullptr) return fail(UCS_ERR_INVALID_PARAM, "skua_rc needs a device and an interface address");
  return Address::decode({static_cast<const std::byte*>(bytes), length.value_or(Address::kSize)});
}

}  // namespace

Result<std::unique_ptr<ucx::Interface>> Interface::open(const ucx::InterfaceArguments& arguments,
                                                        Device& device, bool stands_back) {
  const Options options = Options::table().parse(arguments.settings);
  const auto port = Port::open(device, arguments.parameters.mode.device.dev_name, options);
  SKUA_TRY(port);
  auto events = wire::Events::open();
  SKUA_TRY(events);
  auto interface = std::make_unique<Interface>(arguments, std::move(*events), *port, stands_back);
  if (const Result<> started = interface->start(); !started) {
    const Error error =
        fail(started.error().status, "skua_rc cannot use {}: {}", device.name(), started.error().message);
    if (!stands_back) return error;
    if (log::first_time(error.message)) log::report(error, log::Level::warn);
  }
  return std::unique_ptr<ucx::Interface>(std::move(interface));
}

Interface::Interface(const ucx::InterfaceArguments& arguments, wire::Events events, const Port& port,
                     bool stands_back)
    : wire::Interface(arguments, Endpoint::data_path(), std::move(events),
                      {.open = [this] { return open_pool(); }}),
      port_(port),
      ip_routes_(port.network_interface()),
      stands_back_(stands_back),
      offer_(domain(), arguments.parameters),
      max_transfer_(std::min(kMaxTransfer, port.max_message())) {}

Interface::~Interface() {
  while (!connections_.empty()) connections_.begin()->second->close(UCS_ERR_CANCELED);
  shut_down();
}

Result<> Interface::start() {
  auto switchboard = Switchboard::open(port_, identity_of(worker), has_chores_);
  SKUA_TRY(switchboard);
  SKUA_TRY(events().watch((*switchboard)->fd(), this));
  switchboard_ = std::move(*switchboard);
  return {};
}

// A smaller pool is slower, and better than none.
Result<transfer::WirePool> Interface::open_pool() {
  constexpr unsigned kAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
  std::optional<Error> first_error;
  for (std::size_t size = registry().settings().stage_bytes; size >= kLeastPool; size /= 4) {
    const auto pool = first_error ? transfer::HostPool::create(size) : shared().host_pool();
    SKUA_TRY(pool);
    const std::span<std::byte> bytes = (*pool)->bytes();
    const auto address = reinterpret_cast<std::uintptr_t>(bytes.data());
    const Result<> registered = adopt(
        pool_region_, ibv_reg_mr_iova2(port_.device().pd(), bytes.data(), bytes.size(), address, kAccess),
        "ibv_reg_mr", bytes.size());
    if (!registered) {
      if (!first_error) first_error = registered.error();
      continue;
    }
    if (first_error && log::first_time("a smaller pool")) {
      log::warn("staging through only {} KiB: {}", size >> 10, first_error->message);
    }
    return transfer::WirePool{*pool, {address, pool_region_->rkey}, pool_region_->lkey};
  }
  const Error error = first_error.value_or(Error{});
  return fail(error.status, "cannot register staging memory: {}", error.message);
}

void Interface::describe(uct_iface_attr_t& attributes) const {
  auto& can = attributes.cap;
  can.flags = UCT_IFACE_FLAG_AM_SHORT | UCT_IFACE_FLAG_AM_BCOPY | UCT_IFACE_FLAG_AM_ZCOPY |
              UCT_IFACE_FLAG_PUT_SHORT | UCT_IFACE_FLAG_PUT_BCOPY | UCT_IFACE_FLAG_PUT_ZCOPY |
              UCT_IFACE_FLAG_GET_BCOPY | UCT_IFACE_FLAG_GET_ZCOPY | UCT_IFACE_FLAG_PENDING |
              UCT_IFACE_FLAG_CONNECT_TO_IFACE | UCT_IFACE_FLAG_CB_SYNC | UCT_IFACE_FLAG_EP_CHECK |
              UCT_IFACE_FLAG_ERRHANDLE_PEER_FAILURE | UCT_IFACE_FLAG_INTER_NODE;
  can.event_flags = UCT_IFACE_FLAG_EVENT_SEND_COMP | UCT_IFACE_FLAG_EVENT_RECV | UCT_IFACE_FLAG_EVENT_FD;

  advertise_atomics(attributes);

  can.am.max_short = can.put.max_short = kMaxShort;
  can.am.max_bcopy = can.am.max_zcopy = can.put.max_bcopy = can.get.max_bcopy = kSegment;
  can.am.max_hdr = kMaxHeader;
  can.am.max_iov = kMaxPieces - 1;
  can.put.max_zcopy = can.get.max_zcopy = max_transfer_;
  can.put.max_iov = can.get.max_iov = 1;
  can.am.opt_zcopy_align = can.put.opt_zcopy_align = can.get.opt_zcopy_align = kPciPayload;
  can.am.align_mtu = can.put.align_mtu = can.get.align_mtu = std::size_t{128} << port_.mtu();

  attributes.device_addr_len = PortAddress::kSize;
  attributes.iface_addr_len = InterfaceAddress::kSize;
  attributes.overhead = kPostCost;
  attributes.bandwidth = {0, port_.bandwidth()};
  attributes.latency = {port_.latency(), 0};
  offer_.narrow(attributes);  // last: it takes flags away
}

void Interface::estimate(const ucx::CostQuestion& question, ucx::Costs& costs) const {
  using Kind = ucx::abi::Operation;
  const Kind kind = question.operation;
  const bool buffered = kind == Kind::am_bcopy || kind == Kind::put_bcopy || kind == Kind::get_bcopy;
  const bool zero_copy = kind == Kind::am_zcopy || kind == Kind::put_zcopy || kind == Kind::get_zcopy;
  costs.latency = port_.latency() + (buffered || zero_copy ? kFetchLatency : 0);
  if (buffered) costs.send_overhead += kCopyCost;
  if (zero_copy) costs.completion_overhead = kCompletionCost;
  if (zero_copy && stands_back_) costs.bandwidth.shared *= kOverStockVerbs;
  // The buffer may have no direct route.
  if (kind == Kind::am_zcopy && question.local_type != UCS_MEMORY_TYPE_HOST &&
      question.local_type != UCS_MEMORY_TYPE_UNKNOWN) {
    costs.send_overhead += kBlockingGpuCopy;
  }
}

void Interface::write_device_address(uct_device_addr_t* address) const {
  std::ranges::copy(port_.address().encode(), reinterpret_cast<std::byte*>(address));
}

void Interface::write_address(uct_iface_addr_t* address) const {
  const InterfaceAddress own = switchboard_ != nullptr ? switchboard_->address() : InterfaceAddress{};
  std::ranges::copy(own.encode(), reinterpret_cast<std::byte*>(address));
}

Result<Interface::Peer> Interface::read_address(const ucx::PeerAddress& peer) const {
  if (switchboard_ == nullptr) return fail(UCS_ERR_UNREACHABLE, "skua_rc could not start here");
  const auto port = decode<PortAddress>(peer.device, peer.device_length);
  SKUA_TRY(port);
  SKUA_TRY(port_.address().reaches(*port));
  const auto interface = decode<InterfaceAddress>(peer.interface, peer.interface_length);
  SKUA_TRY(interface);
  return Peer{*port, *interface};
}

Result<> Interface::reaches(const ucx::PeerAddress& peer) const {
  const auto address = read_address(peer);
  SKUA_TRY(address);
  if (address->port.gid == port_.address().gid || !ip_routes_.rule_out(address->port.gid)) return {};
  return fail(UCS_ERR_UNREACHABLE, "no IP route leads from {} to {}", port_.address().describe(),
              address->port.describe());
}

Result<std::unique_ptr<ucx::Endpoint>> Interface::connect(const ucx::PeerAddress& peer) {
  const auto address = read_address(peer);
  SKUA_TRY(address);
  return std::unique_ptr<ucx::Endpoint>(std::make_unique<Endpoint>(*this, address->port, address->interface));
}

ucs_status_t Interface::flush(unsigned flags) {
  if (is_inherited()) return UCS_OK;
  ucs_status_t status = wire::Interface::flush(flags);
  if (status != UCS_OK && status != UCS_INPROGRESS) return status;
  for (const auto& [qp, connection] : connections_) {
    if (connection->is_outgoing() && connection->flush(nullptr) != UCS_OK) status = UCS_INPROGRESS;
  }
  return status;
}

ucs_status_t Interface::fence() {
  for (Connection* connection : unfenced_) {
    connection->leave_fence_list();
    connection->fence();
  }
  unfenced_.clear();
  return wire::Interface::fence();
}

}  // namespace skua::rc
