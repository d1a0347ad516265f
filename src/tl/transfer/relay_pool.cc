#include "tl/transfer/relay_pool.h"

#include <uct/api/uct.h>

#include "base/background.h"

namespace skua::transfer {
namespace {

constexpr std::chrono::seconds kRetryInterval{1};  // a full GPU may have room again

}  // namespace

Result<> RelayPool::open_for(const md::Allocation& user) {
  if (memory_ != nullptr && user.context == last_context_ && user.runtime == allocation_.runtime) return {};
  // The pool dies with its context.
  if (memory_ != nullptr && allocator_->free_bytes() == allocator_->capacity() &&
      allocation_.runtime->allocation_id(reinterpret_cast<const void*>(allocation_.base)) != allocation_.id) {
    close();
  }
  if (memory_ == nullptr) {
    const auto now = std::chrono::steady_clock::now();
    if (failure_ && now < next_try_) return *failure_;
    if (const Result<> made = allocate(user); !made) {
      close();
      next_try_ = now + kRetryInterval;
      return *(failure_ = fail(made.error().status, "the GPU gives no relay pool: {}", made.error().message));
    }
  } else if (user.runtime != allocation_.runtime || user.device != allocation_.device ||
             user.context_handle != allocation_.context_handle) {
    return fail(UCS_ERR_UNSUPPORTED, "this worker's relay pool is on another GPU");
  }
  last_context_ = user.context;
  return {};
}

Result<> RelayPool::allocate(const md::Allocation& user) {
  const std::size_t size = registry_.settings().relay_bytes / PoolAllocator::kUnit * PoolAllocator::kUnit;
  auto memory = user.runtime->allocate_shareable(user, size);
  SKUA_TRY(memory);
  memory_ = std::move(*memory);
  const auto registration =
      registry_.add(reinterpret_cast<void*>(memory_->address), size, UCT_MD_MEM_ACCESS_RMA);
  SKUA_TRY(registration);
  registration_ = *registration;
  const auto access = registry_.access(*registration_, memory_->address, size);
  SKUA_TRY(access);
  const auto key = registry_.key(*registration_, nullptr, size);
  SKUA_TRY(key);
  if (access->allocation.runtime == nullptr || md::Directory::slot_of(key->token()) == 0) {
    return fail(UCS_ERR_EXCEEDS_LIMIT, "it cannot be shown to peers");
  }
  allocation_ = access->allocation;
  allocation_.base = memory_->address;
  token_ = key->token();
  // On a time-sliced GPU, what one link may hold is all that moves in a pair of slices.
  budget_.emplace(allocator_.emplace(size), size, size - size / 16);
  return {};
}

void RelayPool::close() {
  if (registration_ != nullptr) registry_.remove(std::exchange(registration_, nullptr), true);
  if (memory_ != nullptr) background::dispose(std::move(memory_));
}

}  // namespace skua::transfer
