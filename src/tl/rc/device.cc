#include "tl/rc/device.h"

#include <uct/api/uct.h>

#include <array>
#include <climits>
#include <optional>
#include <span>

#include "base/log.h"

namespace skua::rc {
namespace {

constexpr unsigned kNamePriority = 10;  // below that of UCX's own name for the device

class DeviceList {
 public:
  DeviceList() : devices_(ibv_get_device_list(&count_)) {}
  DeviceList(const DeviceList&) = delete;
  DeviceList& operator=(const DeviceList&) = delete;
  ~DeviceList() {
    if (devices_ != nullptr) ibv_free_device_list(devices_);
  }

  std::span<ibv_device*> all() const { return {devices_, devices_ != nullptr ? std::size_t(count_) : 0}; }

 private:
  int count_ = 0;
  ibv_device** devices_;
};

struct Region final : md::NicMemory {
  Owned<ibv_mr> owner;
};

bool processor_wants_relaxed_ordering() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

std::optional<bool> probe_dmabuf(ibv_pd* pd) {
  const Owned<ibv_mr> region(ibv_reg_dmabuf_mr(pd, 0, 1, 0, -1, IBV_ACCESS_LOCAL_WRITE));
  if (errno == EBADF) return true;
  if (errno == EOPNOTSUPP || errno == EPROTONOSUPPORT) return false;
  return std::nullopt;
}

std::optional<Fault> fault_of(const ibv_async_event& event, const std::string& device) {
  const char* text = ibv_event_type_str(event.event_type);
  const Error error = fail(UCS_ERR_IO_ERROR, "{} reports: {}", device, text);
  switch (event.event_type) {
    case IBV_EVENT_QP_FATAL:
      return Fault{.error = error, .qp = event.element.qp->qp_num};
    // The peer's doing, as when it uses a key that we have withdrawn.
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
      return Fault{.error = {UCS_ERR_CONNECTION_RESET, error.message}, .qp = event.element.qp->qp_num};
    case IBV_EVENT_CQ_ERR:
      return Fault{.error = error, .queue = event.element.cq};
    case IBV_EVENT_SRQ_ERR:
      return Fault{.error = error, .queue = event.element.srq};
    case IBV_EVENT_DEVICE_FATAL:
      return Fault{.error = error};
    // A connection outlives these if the port comes back as it was before its retries run out.
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_PKEY_CHANGE:
    case IBV_EVENT_GID_CHANGE:
      log::diag("{}:{} reports: {}", device, event.element.port_num, text);
      return std::nullopt;
    default:
      log::debug("{}", error.message);
      return std::nullopt;
  }
}

}  // namespace

std::vector<std::string> Device::names() {
  std::vector<std::string> names;
  const DeviceList list;
  for (const ibv_device* device : list.all()) {
    if (device->transport_type == IBV_TRANSPORT_IB) names.emplace_back(device->name);
  }
  return names;
}

Result<std::unique_ptr<Device>> Device::open(const std::string& name, const Options& options) {
  // Older kernels need it to keep registered pages with the parent. It fails only when it comes too late.
  ibv_fork_init();
  const DeviceList list;
  for (ibv_device* found : list.all()) {
    if (name != found->name) continue;
    auto device = std::make_unique<Device>();
    device->answers_.name = name;
    device->relaxed_ordering_ = options.relaxed_ordering == UCS_CONFIG_AUTO
                                    ? processor_wants_relaxed_ordering()
                                    : options.relaxed_ordering == UCS_CONFIG_ON;
    if (const Result<> started = device->start(found); !started) {
      return fail(started.error().status, "cannot use {}: {}", name, started.error().message);
    }
    return device;
  }
  return fail(UCS_ERR_NO_DEVICE, "verbs does not list the device {}", name);
}

Result<> Device::start(ibv_device* device) {
  SKUA_TRY(adopt(context_, ibv_open_device(device), "ibv_open_device"));
  SKUA_TRY(checked(ibv_query_device(context(), &limits_), "ibv_query_device"));
  if (limits_.max_srq == 0) return fail(UCS_ERR_UNSUPPORTED, "it has no shared receive queues");
  SKUA_TRY(adopt(pd_, ibv_alloc_pd(context()), "ibv_alloc_pd"));
  answers_.imports_dmabuf = probe_dmabuf(pd());
  locate(*device);
  SKUA_TRY(make_nonblocking(context_->async_fd));
  return events_.start(context_->async_fd, [this] { take_events(); });
}

void Device::locate(const ibv_device& device) {
  std::array<char, PATH_MAX> buffer{};
  const char* path = ucs_topo_resolve_sysfs_path(device.ibdev_path, buffer.data());
  system_device_ = ucs_topo_get_sysfs_dev(device.name, path, kNamePriority);
  pci_bandwidth_ = ucs_topo_get_pci_bw(device.name, path);
}

unsigned Device::access_for(std::uint64_t rights) const {
  unsigned access = relaxed_ordering_ ? IBV_ACCESS_RELAXED_ORDERING : 0;
  if ((rights & UCT_MD_MEM_ACCESS_LOCAL_WRITE) != 0) access |= IBV_ACCESS_LOCAL_WRITE;
  if ((rights & UCT_MD_MEM_ACCESS_REMOTE_GET) != 0) access |= IBV_ACCESS_REMOTE_READ;
  if ((rights & UCT_MD_MEM_ACCESS_REMOTE_PUT) != 0)
    access |= IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
  if ((rights & UCT_MD_MEM_ACCESS_REMOTE_ATOMIC) != 0 && has_atomics()) {
    access |= IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
  }
  return access;
}

Result<std::unique_ptr<md::NicMemory>> Device::register_pointer(std::uintptr_t address, std::size_t length,
                                                                std::uint64_t rights) {
  return wrap(ibv_reg_mr_iova2(pd(), reinterpret_cast<void*>(address), length, address, access_for(rights)),
              "ibv_reg_mr");
}

Result<std::unique_ptr<md::NicMemory>> Device::register_dmabuf(const md::Dmabuf& dmabuf,
                                                               std::uintptr_t address, std::size_t length,
                                                               std::uint64_t rights) {
  const auto access = static_cast<int>(access_for(rights & ~std::uint64_t{UCT_MD_MEM_ACCESS_REMOTE_ATOMIC}));
  return wrap(ibv_reg_dmabuf_mr(pd(), dmabuf.offset, length, address, dmabuf.fd, access),
              "ibv_reg_dmabuf_mr");
}

Result<std::unique_ptr<md::NicMemory>> Device::wrap(ibv_mr* region, const char* call) const {
  Owned<ibv_mr> owner;
  SKUA_TRY(adopt(owner, region, call));
  auto memory = std::make_unique<Region>();
  memory->local_key = region->lkey;
  memory->remote_key = region->rkey;
  memory->owner = std::move(owner);
  return std::unique_ptr<md::NicMemory>(std::move(memory));
}

void Device::add_listener(FaultListener& listener) {
  const std::lock_guard lock(mutex_);
  listeners_.push_back(&listener);
}

void Device::remove_listener(FaultListener& listener) {
  const std::lock_guard lock(mutex_);
  std::erase(listeners_, &listener);
}

void Device::take_events() {
  for (ibv_async_event event; ibv_get_async_event(context(), &event) == 0;) {
    const auto fault = fault_of(event, name());
    // First: whoever destroys the event's object waits for this, perhaps with a listener's lock.
    ibv_ack_async_event(&event);
    if (!fault) continue;
    const std::lock_guard lock(mutex_);
    for (FaultListener* listener : listeners_) listener->on_fault(*fault);
  }
}

}  // namespace skua::rc
