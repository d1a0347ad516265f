#pragma once

#include "gtest/tl/model/operation.h"
#include "gtest/tl/wire/rank.h"

namespace skua::test::model {

// A rank's part of the memory that the test shares with all three.
struct Mailbox {
  struct Key {
    std::uint64_t address;
    std::array<std::byte, 1024> packed;
  };

  std::array<Operation, 1024> operations;  // of all the round's phases
  Card card;
  std::array<Key, kAreas> keys;
  std::array<std::uint64_t, 10> counters;  // skua's, at the latest dump
  Evidence evidence;
};

using Mailboxes = std::array<Mailbox, kRanks>;

// Which of its mailbox's operations a rank is to run. It answers with one byte.
struct Cue {
  std::size_t first;
  std::size_t end;
};

struct Habits {
  bool polls;  // never sleeps on its worker while it waits
  bool atomics;
};

// The main function of a rank's process.
void act(int rank, Mailboxes& mailboxes, int channel, Habits habits);

}  // namespace skua::test::model
