#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "md/gpu/runtime.h"

namespace skua::md {

// A GPU domain's handle for host memory. UCP registers all that it maps with every domain, so nothing is
// pinned until a copy needs it.
class HostRegistration {
 public:
  HostRegistration(void* address, std::size_t length)
      : address_(static_cast<std::byte*>(address)), length_(length) {}

  // Where `user`'s GPU finds the range. Empty if it lies outside the registration, or cannot be pinned.
  std::optional<std::uintptr_t> gpu_address(const Allocation& user, const std::byte* host,
                                            std::size_t length);

 private:
  // A pin serves all GPUs of a vendor, and SharedPins counts its users. It is taken again when the context
  // changes, since it may have ended with the last one.
  struct Pin {
    const Runtime* runtime;
    std::optional<std::uint64_t> context = {};
    std::unique_ptr<PinnedRange> range = {};  // null after a refusal
  };

  std::byte* address_;
  std::size_t length_;
  std::mutex mutex_;
  std::vector<Pin> pins_;
};

}  // namespace skua::md
