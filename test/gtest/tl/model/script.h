#pragma once

#include <random>

#include "gtest/tl/model/operation.h"

namespace skua::test::model {

// Makes up the rounds of a job. They depend on the seed alone, and never on an outcome.
class Script {
 public:
  enum class Fault : std::uint8_t {
    none,
    sleep,      // the victim does not progress
    close,      // the victim closes its endpoint to the other, behind its operations
    abort,      // by force
    stale_key,  // the other keeps the key of an area that the victim has freed
    wild,       // the other aims far beyond its key
    unmap,      // the victim unmaps an area under its peers' operations
    free,       // and frees it, and allocates another
    driver,     // one call or copy fails in the victim
    death,
  };
  static constexpr std::array kFaultNames = {"none", "sleep", "close", "abort",  "stale-key",
                                             "wild", "unmap", "free",  "driver", "death"};

  struct Options {
    std::vector<bench::Memory> memories;
    std::vector<Fault> faults;
    std::size_t most_bytes;
    // UCP has atomics only without peer-failure mode, and there no rank can lose a peer or close by force.
    bool atomics;
    bool bad_keys_end_connections;       // and an atomic on a failed endpoint makes UCP abort
    bool failed_copies_end_connections;  // with no route left to try
  };

  Script(std::uint64_t seed, Options options) : random_(seed), options_(std::move(options)) {}

  Round start();
  Round traffic();
  // After each traffic(): new endpoints and areas for those that a fault may have spoilt, and some more.
  Round recovery();

 private:
  struct Area {
    bench::Memory memory;
    std::size_t length;
    std::size_t used = 0;  // by local ends
    bool spoilt = false;
  };
  // Ranges that are written by one rank belong to it for the round.
  struct Claim {
    int rank;
    int target;
    int area;
    std::size_t at;
    std::size_t length;
    bool writes;
    bool ordered = false;  // before the rank's next operation
  };

  std::size_t below(std::size_t limit) { return random_() % limit; }
  std::size_t some_length(std::size_t most);
  bool is_suspect(int rank, int peer) const;
  bool may_reach(int rank, int peer) const;

  Operation allocation(int rank, int area, bool same_again);
  void add_learning(Phase& phase, int target, int area) const;
  void add_connections(Round& round, const std::vector<std::pair<int, int>>& pairs) const;
  void prepare_fault(Round& round);
  void add_fault();

  void add_operation(int rank);
  void add_access(int rank, Operation operation);
  void add_message(int rank, int peer);
  void add_ordering(int rank, int peer, Verb verb);
  void add_notice(int rank, const Operation& put);
  bool aim(int rank, Operation& operation);
  bool claim(int rank, const Operation& operation);
  bool place_local_end(int rank, Operation& operation);

  std::mt19937_64 random_;
  Options options_;
  std::array<std::array<Area, kAreas>, kRanks> areas_{};

  Fault fault_ = Fault::none;
  int victim_ = 0;
  int other_ = 0;
  int victim_area_ = 0;
  bool struck_ = false;
  Phase main_;
  std::vector<Claim> claims_;
};

}  // namespace skua::test::model
