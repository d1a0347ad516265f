#include "tl/rc/device.h"

#include <array>
#include <climits>
#include <optional>

#include "base/log.h"

namespace skua::rc {
namespace {

constexpr unsigned kNamePriority = 10;  // below that of UCX's own name for the device

// Empty for an event of the device or of a port.
std::optional<void*> context_of(const ibv_async_event& event) {
  switch (event.event_type) {
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_QP_LAST_WQE_REACHED:
      return event.element.qp->qp_context;
    case IBV_EVENT_CQ_ERR:
      return event.element.cq->cq_context;
    case IBV_EVENT_SRQ_ERR:
      return event.element.srq->srq_context;
    case IBV_EVENT_DEVICE_FATAL:
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_PKEY_CHANGE:
    case IBV_EVENT_GID_CHANGE:
      return std::nullopt;
    default:
      return nullptr;
  }
}

}  // namespace

Result<std::shared_ptr<Device>> Device::open(const std::string& name, const verbs::Options& options) {
  auto device = std::make_shared<Device>();
  const auto start = [&]() -> Result<> {
    SKUA_TRY(device->verbs::Device::open(name, options));
    device->locate();
    SKUA_TRY(verbs::make_nonblocking(device->context()->async_fd));
    return device->events_.start(device->context()->async_fd, [raw = device.get()] { raw->take_events(); });
  };
  if (const Result<> started = start(); !started) {
    return fail(started.error().status, "cannot use {}: {}", name, started.error().message);
  }
  return device;
}

void Device::locate() {
  std::array<char, PATH_MAX> buffer{};
  const char* path = ucs_topo_resolve_sysfs_path(context()->device->ibdev_path, buffer.data());
  system_device_ = ucs_topo_get_sysfs_dev(name().c_str(), path, kNamePriority);
  pci_bandwidth_ = ucs_topo_get_pci_bw(name().c_str(), path);
}

void Device::add_listener(EventListener& listener) {
  const std::lock_guard lock(mutex_);
  listeners_.push_back(&listener);
}

void Device::remove_listener(EventListener& listener) {
  const std::lock_guard lock(mutex_);
  std::erase(listeners_, &listener);
}

Error Device::describe(const ibv_async_event& event) const {
  return fail(UCS_ERR_IO_ERROR, "{} reports: {}", name(), ibv_event_type_str(event.event_type));
}

void Device::take_events() {
  for (ibv_async_event event; ibv_get_async_event(context(), &event) == 0;) {
    const std::optional<void*> listener = context_of(event);
    log::report(describe(event), listener ? log::Level::debug : log::Level::diag);
    if (listener && *listener != nullptr) static_cast<EventListener*>(*listener)->on_event(event);
    ibv_ack_async_event(&event);
    if (listener) continue;
    const std::lock_guard lock(mutex_);
    for (EventListener* each : listeners_) each->on_event(event);
  }
}

}  // namespace skua::rc
