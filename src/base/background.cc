#include "base/background.h"

#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <csignal>
#include <cstdlib>
#include <deque>
#include <mutex>

#include "base/ucx/boundary.h"

namespace skua::background {
namespace {

// A kernel that never ends must not keep the process from exiting.
constexpr std::chrono::seconds kWaitAtExit{2};

struct State {
  std::mutex mutex;
  std::condition_variable stopped;
  std::deque<std::function<void()>> waiting;
  bool running = false;
  bool exiting = false;
};

// Never destroyed. A forked child starts with a new one.
State*& state() {
  static State* current = [] {
    pthread_atfork(nullptr, nullptr, [] { state() = new State; });
    return new State;
  }();
  return current;
}

thread_local bool is_background = false;

void work_until_idle(State& all) {
  is_background = true;
  std::unique_lock lock(all.mutex);
  while (!all.waiting.empty() && !all.exiting) {
    std::function<void()> work = std::move(all.waiting.front());
    all.waiting.pop_front();
    lock.unlock();
    ucx::guarded(work);
    work = nullptr;
    lock.lock();
  }
  all.running = false;
  all.stopped.notify_all();
}

// Drivers unload in their own exit handlers, which were registered earlier and so run later.
void stop_at_exit() {
  State& all = *state();
  std::unique_lock lock(all.mutex);
  all.exiting = true;
  all.stopped.wait_for(lock, kWaitAtExit, [&] { return !all.running; });
}

}  // namespace

void run(std::function<void()> work) noexcept {
  ucx::guarded([&] {
    static std::once_flag once;
    std::call_once(once, [] { std::atexit(stop_at_exit); });
    State& all = *state();
    const std::lock_guard lock(all.mutex);
    all.waiting.push_back(std::move(work));
    if (all.running || all.exiting) return;
    start_thread("skua-background", [&all] { work_until_idle(all); }).detach();
    all.running = true;
  });
}

void drain() noexcept {
  State& all = *state();
  std::unique_lock lock(all.mutex);
  all.stopped.wait(lock, [&] { return !all.running || all.exiting; });
}

bool is_current_thread() noexcept { return is_background; }

std::thread start_thread(const char* name, std::function<void()> body) {
  // A thread inherits its creator's mask.
  struct BlockedSignals {
    sigset_t before{};
    BlockedSignals() {
      sigset_t all;
      sigfillset(&all);
      for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
      pthread_sigmask(SIG_BLOCK, &all, &before);
    }
    ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
  } const blocked;
  return std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    ucx::guarded(body);
  });
}

}  // namespace skua::background
