#pragma once

#include <span>

#include "gtest/tl/model/operation.h"

namespace skua::test::model {

// Knows what every target must hold, and holds each round's outcome against that.
class Judge {
 public:
  explicit Judge(std::array<const Evidence*, kRanks> evidence) : evidence_(evidence) {}

  // Throws at the first broken promise.
  void judge(const Round& round);

 private:
  struct Area {
    std::vector<std::byte> bytes;
    // An operation that failed may have written any part of its range.
    std::vector<std::pair<std::size_t, std::size_t>> unknown;
    std::vector<const Operation*> counts;
  };

  void replay(int rank, std::span<const Operation> rest);
  void replay_atomic(const Operation& operation, bool confirmed);
  void check_local_end(int rank, const Operation& operation, const Area& source, std::size_t at) const;
  void end_phase(const Phase& phase);
  static void check_counter(Area& area);
  static void compare(const Area& area, std::size_t at, std::size_t length, const std::byte* seen);

  std::array<const Evidence*, kRanks> evidence_;
  std::array<std::array<Area, kAreas>, kRanks> areas_;
};

std::string describe(int rank, const Operation& operation);

}  // namespace skua::test::model
