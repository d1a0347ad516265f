#include "tl/transfer/atomic.h"

#include <atomic>
#include <mutex>

namespace skua::transfer {
namespace {

template <class Word>
Word outcome(const Atomic& atomic, Word old) {
  const auto operand = static_cast<Word>(atomic.operand);
  switch (atomic.operation) {
    case UCT_ATOMIC_OP_ADD:
      return old + operand;
    case UCT_ATOMIC_OP_AND:
      return old & operand;
    case UCT_ATOMIC_OP_OR:
      return old | operand;
    case UCT_ATOMIC_OP_XOR:
      return old ^ operand;
    case UCT_ATOMIC_OP_SWAP:
      return operand;
    default:
      return old == static_cast<Word>(atomic.compare) ? operand : old;
  }
}

std::mutex gpu_mutex;

template <class Word>
Result<std::uint64_t> apply_to(const Atomic& atomic, const md::Allocation& allocation,
                               std::uintptr_t address) {
  Word old = 0;
  if (allocation.runtime == nullptr) {
    const std::atomic_ref word(*reinterpret_cast<Word*>(address));
    for (old = word.load(); !word.compare_exchange_weak(old, outcome(atomic, old));) continue;
    return old;
  }
  // Copy engines do not wait for the application's kernels, as a kernel of ours would.
  const std::lock_guard lock(gpu_mutex);
  SKUA_TRY(allocation.runtime->copy(allocation, md::Direction::to_host, &old, address, sizeof old));
  if (Word changed = outcome(atomic, old); changed != old) {
    SKUA_TRY(allocation.runtime->copy(allocation, md::Direction::to_device, &changed, address, sizeof old));
  }
  return old;
}

}  // namespace

Result<std::uint64_t> apply(const Atomic& atomic, const md::Allocation& allocation, std::uintptr_t address) {
  if (address % atomic.size != 0) {
    return fail(UCS_ERR_INVALID_ADDR, "an atomic's address {:#x} is not aligned", address);
  }
  return atomic.size == 4 ? apply_to<std::uint32_t>(atomic, allocation, address)
                          : apply_to<std::uint64_t>(atomic, allocation, address);
}

}  // namespace skua::transfer
