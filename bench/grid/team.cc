#include "grid/team.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <stdexcept>
#include <system_error>

namespace skua::bench {

struct Team::Slot {
  alignas(128) std::atomic<std::uint64_t> barriers;
  alignas(128) std::atomic<std::uint64_t> notices;
  alignas(128) std::size_t length;
  std::array<std::byte, 1 << 16> bytes;
};

Team::Team(const std::string& path, int rank, int size, std::function<void()> progress)
    : rank_(rank), size_(size), progress_(std::move(progress)) {
  const std::size_t length = size * sizeof(Slot);
  const int file = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0 || ftruncate(file, length) != 0) throw std::system_error(errno, std::generic_category(), path);
  void* mapping = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (mapping == MAP_FAILED) throw std::system_error(errno, std::generic_category(), path);
  close(file);
  slots_ = static_cast<Slot*>(mapping);
}

Team::~Team() { munmap(slots_, size_ * sizeof(Slot)); }

// bench/compare ends a job that waits too long.
template <class Condition>
void Team::wait_until(Condition done) {
  for (unsigned polls = 1; !done(); ++polls) {
    progress_();
    if (polls % 4096 == 0) sched_yield();
  }
}

void Team::barrier() {
  const std::uint64_t number = ++slots_[rank_].barriers;
  for (int peer = 0; peer < size_; ++peer) wait_until([&] { return slots_[peer].barriers >= number; });
}

std::vector<std::vector<std::byte>> Team::allgather(std::span<const std::byte> mine) {
  Slot& own = slots_[rank_];
  if (mine.size() > own.bytes.size()) throw std::length_error("too much to gather");
  own.length = mine.size();
  std::ranges::copy(mine, own.bytes.begin());
  barrier();
  std::vector<std::vector<std::byte>> all;
  for (const Slot& slot : std::span(slots_, size_))
    all.emplace_back(slot.bytes.begin(), slot.bytes.begin() + slot.length);
  barrier();
  return all;
}

double Team::max(double mine) {
  double largest = mine;
  for (const auto& bytes : allgather(std::as_bytes(std::span(&mine, 1)))) {
    double theirs = 0;
    std::memcpy(&theirs, bytes.data(), sizeof theirs);
    largest = std::max(largest, theirs);
  }
  return largest;
}

void Team::notify(int peer) { ++slots_[peer].notices; }

void Team::wait_for_notice() {
  ++notices_taken_;
  wait_until([&] { return slots_[rank_].notices >= notices_taken_; });
}

}  // namespace skua::bench
