#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

#include "sim/control.h"

// What all simulated libraries of a process share. One lock guards all of it, and theirs.
namespace skua::sim {

// Recursive, since UCX's munmap hooks may call back into a driver.
std::recursive_mutex& mutex();

struct Lock : std::lock_guard<std::recursive_mutex> {
  Lock() : lock_guard(mutex()) {}
};

// Never destroyed, since drivers are called from exit handlers.
template <class T>
T& immortal() {
  static T& object = *new T();
  return object;
}

Settings& settings();

inline bool has_gdr(int gpu) { return (settings().no_gdr >> gpu & 1) == 0; }
inline bool has_dmabuf(int gpu) { return has_gdr(gpu) && (settings().no_dmabuf >> gpu & 1) == 0; }

// How many forks lie between this process and the one that loaded the simulation.
int fork_depth();

// Counts a call. Returns the error with which it has to fail, or 0.
int injected_error(const char* function, int usual_error);
const std::atomic<bool>& faults_were_set();

// One call into a driver.
template <class Status>
class Call {
 public:
  Call(const char* function, Status usual_error)
      : injected(static_cast<Status>(injected_error(function, usual_error))) {}

 private:
  Lock lock_;

 public:
  const Status injected;
};

void count_live(const char* kind, long change);

// A member that makes its owner count as a live object.
class Counted {
 public:
  explicit Counted(const char* kind) : kind_(kind) { count_live(kind_, 1); }
  Counted(const Counted&) = delete;
  Counted& operator=(const Counted&) = delete;
  ~Counted() { count_live(kind_, -1); }

 private:
  const char* kind_;
};

// Ends the process, for what would crash it or corrupt memory on real hardware.
[[noreturn]] void crash(const char* what);

}  // namespace skua::sim
