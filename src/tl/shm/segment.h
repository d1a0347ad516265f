#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "tl/shm/shared_memory.h"
#include "tl/transfer/pool.h"

namespace skua::shm {

// Tells a worker which of its connections have news, so that it polls one word however many there are.
class Doorbell {
 public:
  static constexpr std::size_t kBells = 4096;

  // Returns whether the worker sleeps, and the caller is the one to wake it.
  bool ring(std::size_t bell) {
    bells_[bell / 64 % 64].fetch_or(std::uint64_t{1} << (bell % 64));
    groups_.fetch_or(std::uint64_t{1} << (bell / 64 % 64));
    return asleep_.load() != 0 && asleep_.exchange(0) != 0;
  }

  bool has_rung() const { return groups_.load(std::memory_order_relaxed) != 0; }

  template <class Visit>
  void answer(Visit visit) {
    for (std::uint64_t groups = groups_.exchange(0); groups != 0; groups &= groups - 1) {
      const std::size_t group = std::countr_zero(groups);
      for (std::uint64_t bells = bells_[group].exchange(0); bells != 0; bells &= bells - 1) {
        visit(group * 64 + std::countr_zero(bells));
      }
    }
  }

  // False if it has rung already.
  bool fall_asleep() {
    asleep_.store(1);
    return groups_.load() == 0;
  }

 private:
  std::atomic<std::uint64_t> groups_;
  std::atomic<std::uint32_t> asleep_;
  alignas(128) std::array<std::atomic<std::uint64_t>, 64> bells_;
};

// What a worker shares with all its peers: its staging pool, and after that its doorbell.
class Segment {
 public:
  static Result<std::shared_ptr<Segment>> create(std::size_t pool_bytes);
  static Result<std::shared_ptr<Segment>> attach(const FileDescriptor& fd);
  explicit Segment(SharedMemory memory);

  int fd() const { return memory_.fd(); }
  transfer::Pool& pool() { return pool_; }
  Doorbell& doorbell() const { return *reinterpret_cast<Doorbell*>(pool_.at(pool_.size())); }

 private:
  SharedMemory memory_;
  transfer::Pool pool_;
};

}  // namespace skua::shm
