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

template <class Word>
Word change_host_word(const Atomic& atomic, std::uintptr_t address) {
  const std::atomic_ref word(*reinterpret_cast<Word*>(address));
  Word old = word.load();
  while (!word.compare_exchange_weak(old, outcome(atomic, old))) continue;
  return old;
}

std::mutex gpu_mutex;

template <class Word>
Result<std::uint64_t> change_gpu_word(const Atomic& atomic, const md::Allocation& allocation,
                                      std::uintptr_t address) {
  Word old = 0;
  // Copy engines do not wait for the application's kernels, as a kernel of ours would.
  const std::lock_guard lock(gpu_mutex);
  SKUA_TRY(allocation.runtime->copy(allocation, md::Direction::to_host, &old, address, sizeof old));
  if (Word changed = outcome(atomic, old); changed != old) {
    SKUA_TRY(allocation.runtime->copy(allocation, md::Direction::to_device, &changed, address, sizeof old));
  }
  return old;
}

}  // namespace

std::uint64_t apply_on_host(const Atomic& atomic, std::uintptr_t address) {
  return atomic.size == 4 ? change_host_word<std::uint32_t>(atomic, address)
                          : change_host_word<std::uint64_t>(atomic, address);
}

Result<std::uint64_t> apply_on_gpu(const Atomic& atomic, const md::Allocation& allocation,
                                   std::uintptr_t address) {
  return atomic.size == 4 ? change_gpu_word<std::uint32_t>(atomic, allocation, address)
                          : change_gpu_word<std::uint64_t>(atomic, allocation, address);
}

}  // namespace skua::transfer
