#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/result.h"
#include "md/route/plan.h"

namespace skua::md {

// Memory that a NIC can reach, at the addresses that this process uses, until the object goes.
class NicMemory {
 public:
  virtual ~NicMemory() = default;

  std::uint32_t local_key = 0;
  std::uint32_t remote_key = 0;
  bool needs_flush = false;  // a write has not landed until the NIC reads behind it
};

// The registration calls of a wire that has direct access. `rights` are UCT_MD_MEM_ACCESS_* flags, and
// errors carry their errno.
class Nic {
 public:
  virtual ~Nic() = default;

  virtual NicAnswers answers() const = 0;

  // Host memory, or device memory through a peer-memory client.
  virtual Result<std::unique_ptr<NicMemory>> register_pointer(std::uintptr_t address, std::size_t length,
                                                              std::uint64_t rights) = 0;

  // `address` is the byte at dmabuf.offset.
  virtual Result<std::unique_ptr<NicMemory>> register_dmabuf(const Dmabuf& dmabuf, std::uintptr_t address,
                                                             std::size_t length, std::uint64_t rights) = 0;
};

}  // namespace skua::md
