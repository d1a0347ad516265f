#pragma once

#include <ucs/sys/topo/base/topo.h>

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "base/ucx/async_handler.h"
#include "base/verbs/device.h"
#include "tl/rc/memory.h"

namespace skua::rc {

// Takes a device's asynchronous events, on UCX's asynchronous thread. A queue or a queue pair names its
// listener as its context. Whoever destroys it waits for the call, and so must hold no lock that the call
// takes.
class EventListener {
 public:
  virtual void on_event(const ibv_async_event& event) = 0;

 protected:
  ~EventListener() = default;
};

// A verbs device as skua_rc uses it. Any thread may call.
class Device final : public verbs::Device, public std::enable_shared_from_this<Device> {
 public:
  static Result<std::shared_ptr<Device>> open(const std::string& name, const verbs::Options& options);

  RegionTable& regions() { return regions_; }
  ucs_sys_device_t system_device() const { return system_device_; }

  // In bytes a second; infinite where it is not known.
  double pci_bandwidth() const { return pci_bandwidth_; }

  // For the events of the whole device and of its ports.
  void add_listener(EventListener& listener);
  void remove_listener(EventListener& listener);

  Error describe(const ibv_async_event& event) const;

 private:
  void locate();
  void take_events();

  RegionTable regions_;
  ucs_sys_device_t system_device_ = UCS_SYS_DEVICE_ID_UNKNOWN;
  double pci_bandwidth_ = 0;
  std::mutex mutex_;
  std::vector<EventListener*> listeners_;
  ucx::AsyncHandler events_;
};

}  // namespace skua::rc
