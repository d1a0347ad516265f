#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "base/verbs/handles.h"

namespace skua::verbs {

// A ConnectX-8's second PCI function, which sits beside a GPU and moves its data past the processor.
// Completions take the first function's way, so they say nothing of whether a write has landed.
class DataDirect {
 public:
  // Empty for a device that has none, or whose provider is too old to tell.
  static std::optional<DataDirect> of(ibv_context* context);

  // Whether the two share a PCI bridge.
  bool is_beside(const std::string& gpu_pci_address) const;

  // As Device::register_dmabuf, for a dma-buf that is mapped over PCIe.
  Result<Owned<ibv_mr>> register_dmabuf(ibv_pd* pd, int fd, std::uint64_t offset, std::uintptr_t address,
                                        std::size_t length, unsigned access) const;

 private:
  using Register = ibv_mr* (*)(ibv_pd*, std::uint64_t, std::size_t, std::uint64_t, int, int, int);

  DataDirect(std::filesystem::path folder, Register call) : folder_(std::move(folder)), register_(call) {}

  std::filesystem::path folder_;  // in sysfs
  Register register_;
};

}  // namespace skua::verbs
