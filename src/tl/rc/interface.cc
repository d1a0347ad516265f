// How an interface is opened, and what it tells UCX. progress.cc has its connections and completions.
#include "tl/rc/interface.h"

#include <algorithm>

#include "base/log.h"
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

}  // namespace

Result<std::unique_ptr<ucx::Interface>> Interface::open(const ucx::InterfaceArguments& arguments,
                                                        Device& device, bool stands_back) {
  const verbs::Options options = verbs::Options::table().parse(arguments.settings).with_site_settings();
  const auto port = verbs::Port::open(device, arguments.parameters.mode.device.dev_name, options);
  SKUA_TRY(port);
  auto events = wire::Events::open();
  SKUA_TRY(events);
  auto interface = std::make_unique<Interface>(arguments, std::move(*events), device, *port, stands_back);
  if (const Result<> started = interface->start(); !started) {
    const Error error =
        fail(started.error().status, "skua_rc cannot use {}: {}", device.name(), started.error().message);
    if (!stands_back) return error;
    if (log::first_time(error.message)) log::report(error, log::Level::warn);
  }
  return std::unique_ptr<ucx::Interface>(std::move(interface));
}

Interface::Interface(const ucx::InterfaceArguments& arguments, wire::Events events, Device& device,
                     const verbs::Port& port, bool stands_back)
    : wire::Interface(arguments, Endpoint::data_path(), std::move(events),
                      {.open = [this] { return open_pool(); }}),
      device_(device),
      port_(port),
      stands_back_(stands_back),
      offer_(domain(), arguments.parameters),
      max_transfer_(std::min(kMaxTransfer, port.max_message())),
      send_buffers_(device) {}

Interface::~Interface() {
  std::vector<std::unique_ptr<Queues>> queues;
  if (manager_ != nullptr && !is_inherited()) queues = manager_->remove_interface(address_.id.index);
  connections_.clear();
  for (const auto& responder : closing_) engine().abandon(*responder, UCS_ERR_CANCELED);
  if (!is_inherited()) connection_events_.take();
  shut_down();
}

Result<> Interface::start() {
  SKUA_TRY(connection_events_.open());
  SKUA_TRY(events().watch(connection_events_.fd(), this));
  const auto manager = ConnectionManager::of(worker, port_.options());
  SKUA_TRY(manager);
  const auto address =
      (*manager)->add_interface(device_, port_, connection_events_, shared().has_responder());
  SKUA_TRY(address);
  manager_ = *manager;
  address_ = *address;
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
    auto registered = RegisteredMemory::make(device_, address, bytes.size(), kAccess);
    if (!registered) {
      if (!first_error) first_error = pinning(bytes.size(), registered.error()).error();
      continue;
    }
    if (first_error && log::first_time("a smaller pool")) {
      log::warn("staging through only {} KiB: {}", size >> 10, first_error->message);
    }
    pool_region_ = std::move(*registered);
    return transfer::WirePool{*pool, {address, pool_region_->remote_key}, pool_region_->local_key};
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

  attributes.device_addr_len = DeviceAddress::kSize;
  attributes.iface_addr_len = InterfaceAddress::kSize;
  attributes.overhead = kPostCost;
  attributes.bandwidth = {0, std::min(port_.bandwidth(), device_.pci_bandwidth())};
  attributes.dev_num_paths = port_.paths();
  attributes.max_num_eps = device_.limits().max_qp / port_.paths();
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
  std::ranges::copy(DeviceAddress{port_.address()}.encode(), reinterpret_cast<std::byte*>(address));
}

void Interface::write_address(uct_iface_addr_t* address) const {
  std::ranges::copy(address_.encode(), reinterpret_cast<std::byte*>(address));
}

Result<Peer> Interface::read_address(const ucx::PeerAddress& peer) const {
  if (manager_ == nullptr) return fail(UCS_ERR_UNREACHABLE, "skua_rc could not start here");
  const auto* device = reinterpret_cast<const std::byte*>(peer.device);
  const auto* interface = reinterpret_cast<const std::byte*>(peer.interface);
  if (device == nullptr || interface == nullptr)
    return fail(UCS_ERR_INVALID_PARAM, "skua_rc needs a device and an interface address");
  // Through the connection manager, UCP gives no length, or 0.
  const std::size_t length = peer.device_length.value_or(0);
  const Result<DeviceAddress> port =
      length == 0 && DeviceAddress::is_from_rdmacm(device)
          ? DeviceAddress::from_rdmacm(device, port_.address())
          : DeviceAddress::decode({device, length != 0 ? length : DeviceAddress::kSize});
  SKUA_TRY(port);
  const auto address =
      InterfaceAddress::decode({interface, peer.interface_length.value_or(InterfaceAddress::kSize)});
  SKUA_TRY(address);
  return Peer{address->id, {{*port, address->datagram_qp}}};
}

Result<> Interface::reaches(const ucx::PeerAddress& peer) const {
  const auto address = read_address(peer);
  SKUA_TRY(address);
  manager_->note_rail(address->id, address->rails.front());
  return manager_->reaches(port_, address->rails.front().port);
}

Result<std::unique_ptr<ucx::Endpoint>> Interface::connect(const ucx::PeerAddress& peer) {
  const auto address = read_address(peer);
  SKUA_TRY(address);
  SKUA_TRY(port_.address().paths_to(address->rails.front().port));
  return std::unique_ptr<ucx::Endpoint>(std::make_unique<Endpoint>(
      *this, manager_->peer_at(address->id, address->rails.front()), peer.path % port_.paths()));
}

bool Interface::flush_wire() {
  bool flushed = true;
  for (const auto& [id, connection] : connections_) flushed &= connection->flush() == UCS_OK;
  return flushed;
}

bool Interface::is_writing() const {
  return std::ranges::any_of(connections_,
                             [](const auto& entry) { return entry.second->is_writing(nullptr); });
}

ucs_status_t Interface::fence() {
  for (Channel* channel : unfenced_) {
    channel->leave_fence_list();
    channel->fence();
  }
  unfenced_.clear();
  return wire::Interface::fence();
}

}  // namespace skua::rc
