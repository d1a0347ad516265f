#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "md/gpu/runtime.h"

namespace skua::md {

// Host memory of skua's own, pinned for one GPU context. It must outlive the queues that copy with it.
class BounceBuffer {
 public:
  static Result<BounceBuffer> create(const Allocation& user, std::size_t size);

  // Between `offset` in this buffer and `device`.
  Copy copy(std::size_t offset, std::uintptr_t device, std::size_t length) const {
    return {pages_.get() + offset, pin_->gpu_address + offset, device, length};
  }

 private:
  struct Unmap {
    std::size_t size;
    void operator()(std::byte* pages) const;
  };

  BounceBuffer(std::byte* pages, std::size_t size) : pages_(pages, Unmap{size}) {}

  std::unique_ptr<std::byte, Unmap> pages_;
  std::unique_ptr<PinnedRange> pin_;
};

}  // namespace skua::md
