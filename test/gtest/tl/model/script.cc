#include "gtest/tl/model/script.h"

#include <algorithm>
#include <bit>
#include <cstdio>

namespace skua::test::model {
namespace {

constexpr std::size_t kWord = 8;
constexpr std::size_t kFarBeyond = std::size_t{1} << 30;
constexpr int kNobody = kRanks;

// Of these, only "async" can meet the test's own copies.
constexpr std::array kFailingCalls = {"async",          "async",     "cuMemcpy*Async*",
                                      "cuLaunchKernel", "cuIpc*",    "cuMem*Shareable*",
                                      "cuEventRecord",  "ibv_reg_*", "hsa_amd_memory_async_copy*"};

}  // namespace

// Every order of magnitude is as likely, and so are lengths around a power of two.
std::size_t Script::some_length(std::size_t most) {
  const std::size_t power = std::size_t{1} << below(std::bit_width(most));
  if (below(6) == 0) return 1 + below(most);
  return std::clamp<std::size_t>(below(3) == 0 ? power - 1 + below(3) : power + below(power), 1, most);
}

bool Script::is_suspect(int rank, int peer) const {
  if (fault_ <= Fault::close || (rank != victim_ && peer != victim_)) return false;
  return fault_ >= Fault::unmap || rank == other_ || peer == other_;
}

// UCP pairs two ranks' endpoints, so a close ends the traffic in both directions.
bool Script::may_reach(int rank, int peer) const {
  if (fault_ == Fault::sleep) return rank != victim_;
  if (fault_ != Fault::close && fault_ != Fault::abort) return true;
  return !(rank == other_ && peer == victim_) && !(struck_ && rank == victim_ && peer == other_);
}

Operation Script::allocation(int rank, int area, bool same_again) {
  Area& made = areas_[rank][area];
  if (!same_again) {
    const std::size_t most = options_.most_bytes;
    made.memory = options_.memories[below(options_.memories.size())];
    made.length = (area >= kTargets ? most : most / 32 + below(most / 2)) / kWord * kWord;
  }
  made.spoilt = false;
  return {.verb = Verb::allocate,
          .area = area,
          .length = made.length,
          .value = random_(),
          .memory = made.memory,
          .option = area < kTargets || below(2) == 0};
}

void Script::add_learning(Phase& phase, int target, int area) const {
  for (int rank = 0; rank < kRanks; ++rank) {
    if (rank != target && area < kTargets) phase[rank].push_back({Verb::learn, target, area});
  }
}

void Script::add_connections(Round& round, const std::vector<std::pair<int, int>>& pairs) const {
  Phase& phase = round.phases.emplace_back();
  for (const auto& [rank, peer] : pairs) {
    phase[rank].push_back({Verb::connect, peer});
    for (int area = 0; area < kTargets; ++area) phase[rank].push_back({Verb::learn, peer, area});
    phase[rank].push_back({Verb::flush, peer});
  }
}

Round Script::start() {
  Round round{"the start", {{}}};
  std::vector<std::pair<int, int>> pairs;
  for (int rank = 0; rank < kRanks; ++rank) {
    for (int area = 0; area < kAreas; ++area) round.phases[0][rank].push_back(allocation(rank, area, false));
    for (int step = 1; step < kRanks; ++step) pairs.emplace_back(rank, (rank + step) % kRanks);
  }
  add_connections(round, pairs);
  return round;
}

Round Script::traffic() {
  fault_ = below(2) == 0 ? Fault::none : options_.faults[below(options_.faults.size())];
  const bool bad_key = fault_ >= Fault::stale_key && fault_ <= Fault::free;
  const bool ends_connections = fault_ == Fault::abort || fault_ == Fault::death ||
                                (bad_key && options_.bad_keys_end_connections) ||
                                (fault_ == Fault::driver && options_.failed_copies_end_connections);
  if (options_.atomics && ends_connections) fault_ = Fault::none;
  victim_ = below(kRanks);
  other_ = (victim_ + 1 + below(kRanks - 1)) % kRanks;
  victim_area_ = below(kTargets);
  struck_ = false;
  main_ = {};
  claims_.clear();
  for (auto& areas : areas_) std::ranges::for_each(areas, [](Area& area) { area.used = 0; });

  Round round{std::string("fault ") + kFaultNames[static_cast<int>(fault_)] + ", victim " +
                  std::to_string(victim_) + ", other " + std::to_string(other_),
              {},
              fault_ == Fault::driver};
  prepare_fault(round);
  const std::size_t count = 6 + below(60);
  const std::size_t moment = below(count);
  for (std::size_t i = 0; i < count; ++i) {
    if (i == moment) add_fault();
    add_operation(below(kRanks));
  }
  Phase last;
  for (int rank = 0; rank < kRanks; ++rank) {
    const bool one_by_one = below(2) == 0;
    for (int peer = 0; peer < kRanks; ++peer) {
      if (peer != rank && may_reach(rank, peer) && one_by_one) add_ordering(rank, peer, Verb::flush);
    }
    if (!one_by_one && (fault_ != Fault::sleep || rank != victim_)) add_ordering(rank, 0, Verb::flush_all);
    if (fault_ != Fault::death || rank != victim_) last[rank] = {{Verb::settle}, {Verb::dump}};
  }
  round.phases.insert(round.phases.end(), {main_, last});
  return round;
}

void Script::prepare_fault(Round& round) {
  std::vector<Operation>& first = round.phases.emplace_back()[victim_];
  if (fault_ == Fault::sleep) {
    first.push_back({Verb::sleep});
  } else if (fault_ == Fault::stale_key) {
    first.push_back(allocation(victim_, victim_area_, true));
    round.phases.emplace_back()[kRanks - victim_ - other_].push_back({Verb::learn, victim_, victim_area_});
  }
}

void Script::add_fault() {
  std::vector<Operation>& list = main_[victim_];
  struck_ = true;
  if (fault_ == Fault::close) list.push_back({Verb::close, other_});
  if (fault_ == Fault::abort) list.push_back({.verb = Verb::abort, .peer = other_, .expect = Expect::either});
  if (fault_ == Fault::unmap) list.push_back({.verb = Verb::unmap, .area = victim_area_});
  if (fault_ == Fault::free) list.push_back(allocation(victim_, victim_area_, true));
  if (fault_ == Fault::death) list.push_back({.verb = Verb::die, .expect = Expect::either});
  if (fault_ == Fault::driver) {
    auto& rule = list.emplace_back(Operation{Verb::inject}).rule;
    const char* calls = kFailingCalls[below(kFailingCalls.size())];
    std::snprintf(rule.data(), rule.size(), "%s:%zu", calls, some_length(16));
  }
  if (fault_ == Fault::unmap || fault_ == Fault::free) areas_[victim_][victim_area_].spoilt = true;
}

void Script::add_operation(int rank) {
  const int peer = (rank + 1 + below(kRanks - 1)) % kRanks;
  if (!may_reach(rank, peer)) return;
  constexpr std::array kVerbs = {Verb::put,  Verb::put,  Verb::put,    Verb::put,    Verb::get,
                                 Verb::get,  Verb::get,  Verb::atomic, Verb::atomic, Verb::count,
                                 Verb::send, Verb::send, Verb::fence,  Verb::flush};
  const Verb verb = kVerbs[below(kVerbs.size())];
  if (verb == Verb::send) return add_message(rank, peer);
  if (verb == Verb::fence || verb == Verb::flush) return add_ordering(rank, peer, verb);
  // Some come in bursts, which the engine batches.
  for (std::size_t burst = below(8) == 0 ? 2 + below(10) : 1; burst > 0; --burst)
    add_access(rank,
               {.verb = verb, .peer = peer, .area = static_cast<int>(below(kTargets)), .value = random_()});
}

// Chooses the range: often one that the rank has used already, so that fences and flushes matter.
bool Script::aim(int rank, Operation& operation) {
  const Claim* earlier = claims_.empty()
                             ? nullptr
                             : &claims_[claims_.size() - 1 - below(std::min<std::size_t>(claims_.size(), 6))];
  if (earlier != nullptr && (earlier->rank != rank || earlier->target != operation.peer)) earlier = nullptr;
  if (earlier != nullptr) operation.area = earlier->area;
  const Area& area = areas_[operation.peer][operation.area];
  const std::size_t counter = area.length - kGuard - kWord;
  operation.at = earlier != nullptr ? earlier->at + below(earlier->length) : kGuard + below(counter - kGuard);
  operation.length = some_length(counter - operation.at);
  operation.option = below(2) == 0;
  if (operation.verb == Verb::atomic) {
    operation.length = below(2) == 0 ? 4 : kWord;
    operation.at -= operation.at % operation.length;
    operation.atomic = static_cast<ucp_atomic_op_t>(below(UCP_ATOMIC_OP_LAST));
    operation.option |= operation.atomic == UCP_ATOMIC_OP_SWAP || operation.atomic == UCP_ATOMIC_OP_CSWAP;
    operation.swap = random_();
  } else if (operation.verb == Verb::count) {
    operation = {.verb = Verb::count,
                 .peer = operation.peer,
                 .area = operation.area,
                 .at = counter,
                 .length = kWord,
                 .value = 1 + below(1000),
                 .option = true,
                 .atomic = UCP_ATOMIC_OP_ADD};
  }
  const bool moves_bytes = operation.has_local_end();
  const bool asleep = fault_ == Fault::sleep && operation.peer == victim_;
  return moves_bytes ? !asleep || !bench::is_host(area.memory) : options_.atomics && !asleep;
}

void Script::add_access(int rank, Operation operation) {
  if (!aim(rank, operation) || (operation.has_local_end() && !place_local_end(rank, operation))) return;
  // UCP carries out an earlier fence as an atomic starts, and ends the process if that finds an error.
  const bool flushes_first = is_suspect(rank, operation.peer) && !operation.has_local_end();
  if (flushes_first) add_ordering(rank, operation.peer, Verb::flush);
  const bool to_victim = rank == other_ && operation.peer == victim_ && operation.area == victim_area_;
  if (to_victim && (fault_ == Fault::stale_key || (fault_ == Fault::wild && struck_))) {
    operation.expect = Expect::failure;
    if (fault_ == Fault::wild) operation.at += kFarBeyond;
    return main_[rank].push_back(operation);
  }
  if (operation.verb != Verb::count && !claim(rank, operation)) return;
  if (is_suspect(rank, operation.peer)) {
    operation.expect = Expect::either;
    // A cancelled write may still land.
    if (operation.verb != Verb::get) areas_[operation.peer][operation.area].spoilt = true;
  }
  if (operation.verb == Verb::atomic && operation.atomic == UCP_ATOMIC_OP_CSWAP && below(2) == 0) {
    // A swap ahead of it makes the comparison hold.
    main_[rank].emplace_back(operation).atomic = UCP_ATOMIC_OP_SWAP;
    add_ordering(rank, operation.peer, flushes_first ? Verb::flush : Verb::fence);
    claim(rank, operation);
  }
  main_[rank].push_back(operation);
  if (operation.verb == Verb::put && fault_ == Fault::none && below(5) == 0) add_notice(rank, operation);
}

bool Script::claim(int rank, const Operation& operation) {
  const bool writes = operation.verb != Verb::get;
  bool needs_order = false;
  for (const Claim& held : claims_) {
    if (held.target != operation.peer || held.area != operation.area || (!held.writes && !writes) ||
        held.at >= operation.at + operation.length || operation.at >= held.at + held.length) {
      continue;
    }
    if (held.rank != rank) return false;
    needs_order |= !held.ordered;
  }
  if (needs_order)
    add_ordering(rank, operation.peer,
                 std::array{Verb::fence, Verb::fence, Verb::flush, Verb::flush_all}[below(4)]);
  claims_.push_back({rank, operation.peer, operation.area, operation.at, operation.length, writes});
  return true;
}

bool Script::place_local_end(int rank, Operation& operation) {
  operation.local = kTargets + below(kAreas - kTargets);
  Area& area = areas_[rank][operation.local];
  operation.local_at = area.used + kGuard + below(kWord);
  if (operation.local_at + operation.length + kGuard > area.length) return false;
  area.used = operation.local_at + operation.length + kGuard;
  return true;
}

// After a close or a bad key, UCP cannot always end the other half of a rendezvous.
void Script::add_message(int rank, int peer) {
  const bool in_pair = (rank == victim_ && peer == other_) || (rank == other_ && peer == victim_);
  if ((fault_ == Fault::sleep && peer == victim_) || (fault_ == Fault::close && in_pair)) return;
  if (is_suspect(rank, peer) && (fault_ < Fault::driver || options_.atomics)) return;
  Operation send{.verb = Verb::send,
                 .peer = peer,
                 .length = some_length(options_.most_bytes / 3),
                 .value = random_(),
                 .expect = is_suspect(rank, peer) ? Expect::either : Expect::success,
                 .option = below(2) == 0};
  Operation receive = send;
  receive.verb = Verb::receive;
  receive.peer = rank;
  if (!place_local_end(rank, send) || !place_local_end(peer, receive)) return;
  main_[rank].push_back(send);
  main_[peer].insert(main_[peer].begin() + below(main_[peer].size() + 1), receive);
}

void Script::add_ordering(int rank, int peer, Verb verb) {
  const bool suspect = verb == Verb::flush
                           ? is_suspect(rank, peer)
                           : is_suspect(rank, (rank + 1) % kRanks) || is_suspect(rank, (rank + 2) % kRanks);
  // A fence reports no error, but its rank may have died.
  const bool may_fail = verb == Verb::fence ? fault_ == Fault::death && rank == victim_ : suspect;
  main_[rank].push_back({.verb = verb, .peer = peer, .expect = may_fail ? Expect::either : Expect::success});
  for (Claim& held : claims_)
    held.ordered |= held.rank == rank && (verb != Verb::flush || held.target == peer);
}

void Script::add_notice(int rank, const Operation& put) {
  add_ordering(rank, put.peer, below(2) == 0 ? Verb::flush : Verb::flush_all);
  claims_.push_back({kNobody, put.peer, put.area, put.at, put.length, false});
  const std::uint64_t tag = random_();
  main_[rank].push_back({.verb = Verb::notify, .peer = put.peer, .value = tag});
  main_[put.peer].insert(main_[put.peer].begin(), {Verb::watch, rank, put.area, put.at, put.length, tag});
}

Round Script::recovery() {
  Round round{"the recovery", {{}, {}}};
  Phase learning;
  std::vector<std::pair<int, int>> pairs;
  for (int rank = 0; rank < kRanks; ++rank) {
    for (int peer = 0; peer < kRanks; ++peer) {
      const bool closed = fault_ == Fault::close && rank + peer == victim_ + other_;
      if (peer == rank || (!is_suspect(rank, peer) && !closed)) continue;
      pairs.emplace_back(rank, peer);
      round.phases[0][rank].push_back(
          {.verb = options_.atomics ? Verb::close : Verb::abort, .peer = peer, .expect = Expect::either});
    }
    // This takes an error that has not been reported yet.
    if (!round.phases[0][rank].empty())
      round.phases[0][rank].push_back({.verb = Verb::flush_all, .expect = Expect::either});
    for (int area = 0; area < kAreas; ++area) {
      const bool lost = areas_[rank][area].spoilt || (fault_ == Fault::death && rank == victim_);
      if (!lost && below(12) != 0) continue;
      round.phases[1][rank].push_back(allocation(rank, area, below(2) == 0));
      add_learning(learning, rank, area);
    }
  }
  add_connections(round, pairs);
  round.phases.push_back(learning);
  return round;
}

}  // namespace skua::test::model
