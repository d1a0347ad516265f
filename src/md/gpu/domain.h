#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "base/settings.h"
#include "base/ucx/domain.h"
#include "base/ucx/memory_events.h"
#include "md/gpu/runtime.h"

namespace skua::md {

// A vendor's memory domain: it tells UCP what a pointer is, allocates, and gives UCX's own InfiniBand
// transports their dma-bufs. It exists without a GPU too, to stand in for those of the peers. Each of its
// handles is a HostRegistration, which for GPU memory stays unused.
class GpuDomain : public ucx::Domain {
 public:
  GpuDomain(const Vendor& vendor, Settings settings);

  void describe(ucx::abi::DomainAttributes& attributes) const override;
  std::vector<ucx::TransportDevice> devices() const override;
  Result<uct_mem_h> register_memory(void* address, std::size_t length, std::uint64_t flags) override;
  Result<> deregister_memory(uct_mem_h handle, uct_completion_t* invalidated) override;
  Result<ucx::AllocatedMemory> allocate(std::size_t length, ucs_memory_type_t type,
                                        ucs_sys_device_t device) override;
  Result<> free(uct_mem_h handle) override;
  ucs_status_t query_memory(const void* address, std::size_t length,
                            ucx::abi::MemoryAttributes& attributes) override;
  ucs_status_t detect_memory(const void* address, std::size_t length, ucs_memory_type_t& type) override;

 protected:
  // Whether UCP should give this domain's transport the copies where UCX's own could do them.
  bool outranks_stock() const { return runtime_ != nullptr && vendor_.outranks_stock; }

 private:
  struct NicSupport {
    std::once_flag judged;
    bool registrable = true;
  };

  void attach();
  Runtime& runtime() const { return *runtime_; }
  Runtime* attach_once_started();
  std::optional<Allocation> classify(const void* address);
  void watch_allocations();
  bool nics_can_register(const Allocation& allocation);
  bool serves_dmabufs() const;
  ucx::MemoryRange survey(const Allocation& first, std::uintptr_t address, std::size_t length);
  void note(const Allocation& allocation);
  void answer_query(const Allocation& allocation, std::uintptr_t address, std::size_t length,
                    ucx::abi::MemoryAttributes& attributes);
  void answer_dmabuf(const Allocation& allocation, std::uintptr_t address, std::size_t length,
                     ucx::abi::MemoryAttributes& attributes) const;
  Result<std::unique_ptr<Dmabuf>> export_as_planned(const Allocation& allocation, std::uintptr_t address,
                                                    std::size_t length) const;

  const Vendor& vendor_;
  Settings settings_;
  bool has_gpu_ = false;
  std::once_flag attached_;
  std::atomic<Runtime*> runtime_ = nullptr;       // null without a GPU, and while its driver is dormant
  std::vector<ucs_sys_device_t> system_devices_;  // by Allocation::device
  std::vector<NicSupport> nic_support_;           // likewise
  FreeListener report_late_ = nullptr;            // for frees that the ledger finds
};

}  // namespace skua::md
