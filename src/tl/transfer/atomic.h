#pragma once

#include <uct/api/uct.h>

#include <cstdint>

#include "base/result.h"
#include "md/gpu/runtime.h"

namespace skua::transfer {

struct Atomic {
  std::uint8_t operation = UCT_ATOMIC_OP_ADD;  // a uct_atomic_op_t
  std::uint8_t size = 0;                       // 4 or 8
  std::uint64_t operand = 0;
  std::uint64_t compare = 0;

  bool is_valid() const { return operation < UCT_ATOMIC_OP_LAST && (size == 4 || size == 8); }
  bool operator==(const Atomic&) const = default;
};

// Both take an aligned address, and give the word's earlier value. On a GPU it is atomic with respect to all
// of skua's atomics in this process, and not to kernels.
std::uint64_t apply_on_host(const Atomic& atomic, std::uintptr_t address);
Result<std::uint64_t> apply_on_gpu(const Atomic& atomic, const md::Allocation& allocation,
                                   std::uintptr_t address);

}  // namespace skua::transfer
