#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <vector>

#include "sim/core/memory.h"

// The copy engines: one thread that sleeps until work is due, and runs it in any order that is allowed.
namespace skua::sim {

using Clock = std::chrono::steady_clock;

struct Work {
  // Both ranges have the same length. The pieces of all copies of one Work land in any order.
  void add_copy(const Extents& to, const Extents& from);

  struct Piece {
    Extent to;
    Extent from;
  };
  std::vector<Piece> pieces;
  std::vector<std::shared_ptr<Work>> after;  // their failure is this one's too
  std::function<bool()> may_start;           // optional
  std::function<void(Work&)> first;          // optional; may add pieces
  std::function<void(bool succeeded)> then;  // optional

  bool computes = false;  // needs the processors, and so a time slice

  Clock::time_point due;
  bool done = false;
  bool failed = false;
};

void submit(const std::shared_ptr<Work>& work);

// For calls that poll: saves them from waiting until the engines' thread gets a CPU.
void run_due_work();

// Runs work, due or not, until `condition` holds or the deadline passes. May release the lock meanwhile.
void wait_until(const std::function<bool()>& condition,
                Clock::time_point deadline = Clock::time_point::max());
// Returns whether it succeeded.
bool finish(const std::shared_ptr<Work>& work);

// Something changed on which work or a waiting thread may depend.
void wake_waiters();

void hold_work(bool hold);
bool work_is_held();

void run_application_kernel(bool running);
// These may release the lock meanwhile. An exclusive wait holds up the callers of the second.
void wait_for_application_kernel(bool exclusive);
void wait_for_exclusive_calls();

// For the child of a fork, which has no engines.
void abandon_work();

}  // namespace skua::sim
