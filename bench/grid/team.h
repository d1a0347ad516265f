#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace skua::bench {

// The ranks of one job. They meet in a shared file, so that no measured transport carries their barriers.
class Team {
 public:
  // `progress` is called while this rank waits.
  Team(const std::string& path, int rank, int size, std::function<void()> progress);
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;
  ~Team();

  int rank() const { return rank_; }
  int size() const { return size_; }

  void barrier();
  std::vector<std::vector<std::byte>> allgather(std::span<const std::byte> mine);
  double max(double mine);

  // A signal to `peer`, and the wait for its next one.
  void notify(int peer);
  void wait_for_notice();

 private:
  struct Slot;

  template <class Condition>
  void wait_until(Condition done);

  int rank_;
  int size_;
  std::function<void()> progress_;
  Slot* slots_;
  std::uint64_t notices_taken_ = 0;
};

}  // namespace skua::bench
