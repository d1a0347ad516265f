#pragma once

#include <ucs/sys/topo/base/topo.h>

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "md/registry/nic.h"
#include "tl/rc/async_handler.h"
#include "tl/rc/settings.h"
#include "tl/rc/verbs.h"

namespace skua::rc {

// An asynchronous event that ends connections.
struct Fault {
  Error error;
  std::uint32_t qp = 0;         // the one that it ends, or 0
  const void* queue = nullptr;  // or the shared queue whose users it ends; with neither, it ends all
};

class FaultListener {
 public:
  // On UCX's asynchronous thread.
  virtual void on_fault(const Fault& fault) = 0;

 protected:
  ~FaultListener() = default;
};

// An open verbs device, with its protection domain.
class Device final : public md::Nic {
 public:
  // The InfiniBand and RoCE devices.
  static std::vector<std::string> names();
  static Result<std::unique_ptr<Device>> open(const std::string& name, const Options& options);

  md::NicAnswers answers() const override { return answers_; }
  Result<std::unique_ptr<md::NicMemory>> register_pointer(std::uintptr_t address, std::size_t length,
                                                          std::uint64_t rights) override;
  Result<std::unique_ptr<md::NicMemory>> register_dmabuf(const md::Dmabuf& dmabuf, std::uintptr_t address,
                                                         std::size_t length, std::uint64_t rights) override;

  const std::string& name() const { return answers_.name; }
  ibv_context* context() const { return context_.get(); }
  ibv_pd* pd() const { return pd_.get(); }
  const ibv_device_attr& limits() const { return limits_; }
  bool has_atomics() const { return limits_.atomic_cap != IBV_ATOMIC_NONE; }
  bool relaxed_ordering() const { return relaxed_ordering_; }
  ucs_sys_device_t system_device() const { return system_device_; }

  // In bytes a second; infinite where it is not known.
  double pci_bandwidth() const { return pci_bandwidth_; }

  void add_listener(FaultListener& listener);
  void remove_listener(FaultListener& listener);

 private:
  Result<> start(ibv_device* device);
  void locate(const ibv_device& device);
  unsigned access_for(std::uint64_t rights) const;
  Result<std::unique_ptr<md::NicMemory>> wrap(ibv_mr* region, const char* call) const;
  void take_events();

  Owned<ibv_context> context_;
  Owned<ibv_pd> pd_;
  ibv_device_attr limits_{};
  md::NicAnswers answers_;
  bool relaxed_ordering_ = false;
  ucs_sys_device_t system_device_ = UCS_SYS_DEVICE_ID_UNKNOWN;
  double pci_bandwidth_ = 0;
  std::mutex mutex_;
  std::vector<FaultListener*> listeners_;
  AsyncHandler events_;
};

}  // namespace skua::rc
