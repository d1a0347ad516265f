#pragma once

#include <ucp/api/ucp.h>

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "memory/buffer.h"

// What the script asks of three ranks, and what they report.
namespace skua::test::model {

inline constexpr int kRanks = 3;
// A rank's first areas are the targets of its peers. The others hold its own ends of transfers.
inline constexpr int kTargets = 3;
inline constexpr int kAreas = 5;
inline constexpr std::size_t kMostBytes = std::size_t{4} << 20;
// Around an area's mapped range, and around each local end.
inline constexpr std::size_t kGuard = 24;
inline constexpr std::byte kBlank{0xa5};

enum class Verb : std::uint8_t {
  // These have a peer. `area` and `at` are the peer's, and `local` and `local_at` our own.
  put,
  get,
  atomic,
  count,  // a fetch-add that races with other ranks' on the area's last word
  send,
  receive,
  notify,  // tells the peer that flushed bytes are in place
  watch,   // reads them from our `area` as the notice arrives
  flush,
  close,
  abort,  // closes by force
  connect,
  learn,  // the current key of the peer's area
  // These have none.
  fence,
  flush_all,
  allocate,  // frees the area first, so the new one tends to have the same address
  unmap,
  inject,  // a failure of the driver
  sleep,   // without progress, until the next phase
  die,
  settle,  // cancels receives that nothing will match, and ends injection
  dump,
  leave,
};

enum class Expect : std::uint8_t { success, either, failure };

struct Operation {
  bool has_peer() const { return verb <= Verb::learn; }
  bool has_local_end() const {
    return verb == Verb::put || verb == Verb::get || verb == Verb::send || verb == Verb::receive;
  }

  Verb verb{};
  int peer = 0;
  int area = 0;
  std::size_t at = 0;
  std::size_t length = 0;
  std::uint64_t value = 0;  // a pattern's seed, which is also a message's tag; or an operand
  Expect expect = Expect::success;
  int local = 0;
  std::size_t local_at = 0;
  bench::Memory memory{};
  bool option = false;  // a transfer is marked as one of many; an atomic fetches; an area is mapped
  ucp_atomic_op_t atomic{};
  std::uint64_t swap = 0;
  std::array<char, 48> rule{};

  ucs_status_t status = UCS_INPROGRESS;
  std::uint64_t fetched = 0;
};

// The ranks run their lists at the same time. A phase ends when all have finished.
using Phase = std::array<std::vector<Operation>, kRanks>;

struct Round {
  std::string title;
  std::vector<Phase> phases;
  bool one_error = false;  // so only one pair of ranks may see one
};

using Bytes = std::array<std::byte, kMostBytes>;

// Copies that a rank makes for the judge, at the offsets of the originals.
struct Evidence {
  std::array<Bytes, kAreas> areas;  // targets at a dump, and local ends as their transfers complete
  std::array<Bytes, kTargets> watched;
};

}  // namespace skua::test::model
