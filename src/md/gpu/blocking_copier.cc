#include "md/gpu/blocking_copier.h"

#include <sched.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "base/background.h"
#include "base/log.h"
#include "md/gpu/bounce_buffer.h"

namespace skua::md {
namespace {

// While the GPU copies one slot, the CPU fills or drains the others.
constexpr std::size_t kSlots = 4;
constexpr std::size_t kSlotBytes = std::size_t{128} << 10;
constexpr std::size_t kMaxIdleLanes = 32;
constexpr unsigned kSpinsPerYield = 1U << 14;

}  // namespace

Result<> wait_for(CopyQueue& queue, std::uint64_t count) {
  for (unsigned spins = 1;; ++spins) {
    const auto finished = queue.finished();
    SKUA_TRY(finished);
    if (*finished >= count) return {};
    if (spins % kSpinsPerYield == 0) sched_yield();
  }
}

class BlockingCopier::Lane {
 public:
  Lane(const Allocation& user, Direction direction) : context_(user.context), direction_(direction) {}

  Result<> open(const Allocation& user) {
    auto bounce = BounceBuffer::create(user, kSlots * kSlotBytes);
    SKUA_TRY(bounce);
    bounce_.emplace(std::move(*bounce));
    auto queue = user.runtime->create_queue(user, direction_);
    SKUA_TRY(queue);
    queue_ = std::move(*queue);
    return {};
  }

  void close_queue() { queue_.reset(); }

  bool serves(const Allocation& user, Direction direction) const {
    return context_ == user.context && direction_ == direction;
  }

  Result<> copy(std::byte* host, std::uintptr_t device, std::size_t length) {
    const std::size_t pieces = (length + kSlotBytes - 1) / kSlotBytes;
    const auto piece = [&](std::size_t index) {
      return bounce_->copy(index % kSlots * kSlotBytes, device + index * kSlotBytes,
                           std::min(kSlotBytes, length - index * kSlotBytes));
    };
    for (std::size_t started = 0, done = 0; done < pieces; ++done) {
      for (; started < std::min(pieces, done + kSlots); ++started) {
        const Copy next = piece(started);
        if (direction_ == Direction::to_device)
          std::memcpy(next.host, host + started * kSlotBytes, next.length);
        SKUA_TRY(queue_->submit({&next, 1}));
      }
      SKUA_TRY(wait_for(*queue_, ++awaited_));
      const Copy landed = piece(done);
      if (direction_ == Direction::to_host) std::memcpy(host + done * kSlotBytes, landed.host, landed.length);
    }
    return {};
  }

 private:
  std::uint64_t context_;
  Direction direction_;
  std::uint64_t awaited_ = 0;
  std::optional<BounceBuffer> bounce_;
  std::unique_ptr<CopyQueue> queue_;
};

BlockingCopier::BlockingCopier() = default;
BlockingCopier::~BlockingCopier() { background::drain(); }

Result<> BlockingCopier::copy(const Allocation& allocation, Direction direction, std::byte* host,
                              std::uintptr_t device, std::size_t length) {
  if (length == 0) return {};
  auto lane = take_lane(allocation, direction);
  auto copied = lane ? (*lane)->copy(host, device, length) : lane.error();
  if (copied) {
    put_back(std::move(*lane));
    return {};
  }
  if (lane) discard(std::move(*lane));
  if (log::first_time(copied.error().message))
    log::diag("{}; trying the driver's own, slower copy", copied.error().message);
  return copied;
}

Result<std::unique_ptr<BlockingCopier::Lane>> BlockingCopier::take_lane(const Allocation& allocation,
                                                                        Direction direction) {
  {
    const std::lock_guard lock(mutex_);
    for (auto idle = idle_.end(); idle != idle_.begin();) {
      if (!(*--idle)->serves(allocation, direction)) continue;
      auto lane = std::move(*idle);
      idle_.erase(idle);
      return lane;
    }
  }
  auto lane = std::make_unique<Lane>(allocation, direction);
  const Result<> opened = lane->open(allocation);
  if (opened) return lane;
  discard(std::move(lane));
  return opened.error();
}

// Its copies must end before the caller tries again. Unpinning its buffer may wait for kernels.
void BlockingCopier::discard(std::unique_ptr<Lane> lane) {
  lane->close_queue();
  background::dispose(std::move(lane));
}

void BlockingCopier::put_back(std::unique_ptr<Lane> lane) {
  const std::lock_guard lock(mutex_);
  if (idle_.size() == kMaxIdleLanes) {
    background::dispose(std::move(idle_.front()));
    idle_.erase(idle_.begin());
  }
  idle_.push_back(std::move(lane));
}

}  // namespace skua::md
