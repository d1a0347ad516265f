#include "gtest/tl/model/judge.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <sstream>
#include <stdexcept>
#include <utility>

namespace skua::test::model {
namespace {

void demand(bool kept, const std::string& otherwise) {
  if (!kept) throw std::runtime_error(otherwise);
}

std::vector<std::byte> pattern(std::uint64_t seed, std::size_t length) {
  std::vector<std::byte> bytes(length);
  bench::write_pattern(bytes, seed);
  return bytes;
}

// A write has succeeded if neither it nor anything up to the next flush of its endpoint reports an error.
bool is_confirmed(std::span<const Operation> rest) {
  const Operation& first = rest.front();
  if (first.status != UCS_OK) return false;
  if (first.has_local_end() ? first.verb != Verb::put : first.option) return true;
  for (const Operation& later : rest) {
    if (later.has_peer() && later.peer != first.peer) continue;
    if (later.verb == Verb::abort) return false;
    if (later.verb == Verb::flush || later.verb == Verb::flush_all || later.verb == Verb::close)
      return later.status == UCS_OK;
  }
  return false;
}

std::uint64_t result_of(const Operation& operation, std::uint64_t old, std::uint64_t operand) {
  switch (operation.atomic) {
    case UCP_ATOMIC_OP_ADD:
      return old + operand;
    case UCP_ATOMIC_OP_AND:
      return old & operand;
    case UCP_ATOMIC_OP_OR:
      return old | operand;
    case UCP_ATOMIC_OP_XOR:
      return old ^ operand;
    case UCP_ATOMIC_OP_CSWAP:
      return old == operand ? operation.swap : old;
    default:
      return operand;
  }
}

template <class Check>
void blaming(int rank, const Operation& operation, Check check) {
  try {
    check();
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(describe(rank, operation) + ": " + error.what());
  }
}

}  // namespace

void Judge::judge(const Round& round) {
  std::set<int> failing_pairs;
  for (const Phase& phase : round.phases) {
    for (int rank = 0; rank < kRanks; ++rank) {
      for (std::size_t i = 0; i < phase[rank].size(); ++i) {
        const Operation& operation = phase[rank][i];
        if (operation.has_peer() && operation.status != UCS_OK) failing_pairs.insert(rank + operation.peer);
        blaming(rank, operation, [&] { replay(rank, std::span(phase[rank]).subspan(i)); });
      }
    }
    end_phase(phase);
  }
  demand(!round.one_error || failing_pairs.size() <= 1,
         "one failure reached the operations of several peers");
}

void Judge::replay(int rank, std::span<const Operation> rest) {
  const Operation& operation = rest.front();
  demand(operation.status == UCS_OK || operation.expect != Expect::success, "no fault explains the error");
  const bool confirmed = is_confirmed(rest);
  if (operation.expect == Expect::failure)
    return demand(!confirmed, "it cannot have worked, and no error came");

  Area& target = areas_[operation.peer][operation.area];
  if (operation.verb == Verb::put && confirmed) {
    bench::write_pattern(std::span(target.bytes).subspan(operation.at, operation.length), operation.value);
  } else if (operation.verb == Verb::put || (operation.verb == Verb::count && !confirmed)) {
    target.unknown.emplace_back(operation.at, operation.at + operation.length);
  } else if (operation.verb == Verb::get && confirmed) {
    check_local_end(rank, operation, target, operation.at);
  } else if (operation.verb == Verb::receive && confirmed) {
    check_local_end(rank, operation, {pattern(operation.value, operation.length), {}, {}}, 0);
  } else if (operation.verb == Verb::atomic) {
    replay_atomic(operation, confirmed);
  } else if (operation.verb == Verb::count) {
    target.counts.push_back(&operation);
  }
}

void Judge::replay_atomic(const Operation& operation, bool confirmed) {
  Area& target = areas_[operation.peer][operation.area];
  const std::size_t end = operation.at + operation.length;
  if (confirmed && operation.option)
    compare(target, operation.at, operation.length, reinterpret_cast<const std::byte*>(&operation.fetched));
  const auto overlaps = [&](const auto& range) { return range.first < end && operation.at < range.second; };
  if (!confirmed || std::ranges::any_of(target.unknown, overlaps))
    target.unknown.emplace_back(operation.at, end);
  std::uint64_t old = 0;
  std::uint64_t operand = 0;
  std::memcpy(&old, &target.bytes[operation.at], operation.length);
  std::memcpy(&operand, &operation.value, operation.length);
  const std::uint64_t result = result_of(operation, old, operand);
  std::memcpy(&target.bytes[operation.at], &result, operation.length);
}

void Judge::check_local_end(int rank, const Operation& operation, const Area& source, std::size_t at) const {
  const std::byte* seen = &evidence_[rank]->areas[operation.local][operation.local_at];
  compare(source, at, operation.length, seen);
  for (const std::byte* guard : {seen - kGuard, seen + operation.length})
    demand(std::count(guard, guard + kGuard, kBlank) == kGuard, "a byte beside the destination has changed");
}

// An area that was replaced during the phase served the others' operations until then.
void Judge::end_phase(const Phase& phase) {
  for (auto& areas : areas_) std::ranges::for_each(areas, check_counter);
  for (int rank = 0; rank < kRanks; ++rank) {
    for (const Operation& operation : phase[rank]) {
      Area& own = areas_[rank][operation.area];
      if (operation.verb == Verb::allocate && operation.area < kTargets)
        own = {pattern(operation.value, operation.length), {}, {}};
      if (operation.verb == Verb::watch) {
        const std::byte* seen = &evidence_[rank]->watched[operation.area][operation.at];
        blaming(rank, operation, [&] { compare(own, operation.at, operation.length, seen); });
      }
      for (int area = 0; operation.verb == Verb::dump && area < kTargets; ++area) {
        const Area& dumped = areas_[rank][area];
        blaming(rank, {.verb = Verb::dump, .area = area, .status = UCS_OK},
                [&] { compare(dumped, 0, dumped.bytes.size(), evidence_[rank]->areas[area].data()); });
      }
    }
  }
}

// In some order, each fetch-add must have seen the sum of those before it.
void Judge::check_counter(Area& area) {
  const std::vector<const Operation*> counts = std::exchange(area.counts, {});
  if (counts.empty()) return;
  const std::size_t at = counts.front()->at;
  if (std::ranges::any_of(area.unknown, [&](const auto& range) { return range.first == at; })) return;
  std::uint64_t sum = 0;
  std::memcpy(&sum, &area.bytes[at], sizeof sum);
  for (std::size_t i = 0; i < counts.size(); ++i) {
    const auto next = std::ranges::find(counts, sum, &Operation::fetched);
    demand(next != counts.end(), "racing fetch-adds fit no order: none fetched " + std::to_string(sum));
    sum += (*next)->value;
  }
  std::memcpy(&area.bytes[at], &sum, sizeof sum);
}

void Judge::compare(const Area& area, std::size_t at, std::size_t length, const std::byte* seen) {
  const std::byte* wanted = &area.bytes[at];
  for (std::size_t done = 0; done < length && std::memcmp(wanted + done, seen + done, length - done) != 0;) {
    done = std::mismatch(wanted + done, wanted + length, seen + done).first - wanted;
    const auto excuse = std::ranges::find_if(area.unknown, [&](const auto& range) {
      return range.first <= at + done && at + done < range.second;
    });
    demand(excuse != area.unknown.end(), bench::Mismatch{at + done, wanted[done], seen[done]}.describe());
    done = excuse->second - at;
  }
}

std::string describe(int rank, const Operation& operation) {
  constexpr std::array kVerbs = {"put",    "get",   "atomic",    "count",    "send",  "receive",
                                 "notify", "watch", "flush",     "close",    "abort", "connect",
                                 "learn",  "fence", "flush_all", "allocate", "unmap", "inject",
                                 "sleep",  "die",   "settle",    "dump",     "leave"};
  std::ostringstream text;
  text << "rank " << rank << ' ' << kVerbs.at(static_cast<int>(operation.verb)) << ' '
       << operation.rule.data();
  if (operation.has_peer()) text << "peer " << operation.peer << ' ';
  if (operation.length != 0 || operation.area != 0)
    text << "area " << operation.area << " at " << operation.at << " length " << operation.length << ' ';
  if (operation.has_local_end()) text << "local " << operation.local << " at " << operation.local_at << ' ';
  if (operation.verb == Verb::atomic)
    text << "opcode " << operation.atomic << (operation.option ? " fetching " : " ");
  if (operation.verb == Verb::allocate) text << bench::name_of(operation.memory) << ' ';
  if (operation.expect == Expect::failure) text << "(must fail) ";
  text << "-> " << ucs_status_string(operation.status);
  return text.str();
}

}  // namespace skua::test::model
