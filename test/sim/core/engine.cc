#include "sim/core/engine.h"

#include <pthread.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <csignal>
#include <cstring>
#include <random>
#include <thread>
#include <utility>

namespace skua::sim {
namespace {

constexpr std::size_t kPieceBytes = std::size_t{64} << 10;
// A plain store to memory can let work start, and wakes nobody.
constexpr auto kPollInterval = std::chrono::milliseconds(1);

struct Engine {
  std::vector<std::shared_ptr<Work>> pending;
  std::condition_variable_any submitted;
  std::condition_variable_any progressed;
  std::minstd_rand random{static_cast<unsigned>(settings().seed)};
  bool has_thread = false;
  bool held = false;
  bool kernel_runs = false;
  int exclusive_calls = 0;
};

Engine& engine() { return immortal<Engine>(); }

bool can_start(const Work& work) {
  return std::all_of(work.after.begin(), work.after.end(), [](const auto& other) { return other->done; }) &&
         (!work.may_start || work.may_start());
}

// A short copy lands byte by byte from its end, and a processor may watch it do so.
void copy_piece(std::byte* to, const std::byte* from, std::size_t length) {
  if (length > 256) return void(std::memmove(to, from, length));
  while (length-- > 0) std::atomic_ref(to[length]).store(from[length], std::memory_order_release);
}

void run(Work& work) {
  for (const auto& other : work.after) work.failed |= other->failed;
  if (const auto first = std::exchange(work.first, nullptr); first && !work.failed) first(work);
  if (!work.pieces.empty() && injected_error("async", 1) != 0) work.failed = true;
  if (work.failed) work.pieces.clear();
  std::shuffle(work.pieces.begin(), work.pieces.end(), engine().random);
  for (const auto& [to, from] : work.pieces) {
    for (const Region* region : {to.region.get(), from.region.get()}) {
      if (!region->released) continue;
      // A real GPU faults, and its context is lost.
      crash(region->on_host() ? "host memory was unpinned under a copy in flight"
                              : "GPU memory was freed under a copy in flight");
    }
    copy_piece(to.bytes(), from.bytes(), to.length);
  }
  work.pieces.clear();
  work.after.clear();
  work.may_start = nullptr;
  work.done = true;
  if (const auto then = std::exchange(work.then, nullptr)) then(!work.failed);
}

// Runs what can start and is due by `time`, in random order. Returns whether there was any.
bool run_round(Clock::time_point time) {
  auto& pending = engine().pending;
  const auto stays = [&](const auto& work) { return work->due > time || !can_start(*work); };
  const auto first_ready = std::partition(pending.begin(), pending.end(), stays);
  std::vector<std::shared_ptr<Work>> ready(first_ready, pending.end());
  pending.erase(first_ready, pending.end());
  std::shuffle(ready.begin(), ready.end(), engine().random);
  for (const auto& work : ready) run(*work);
  if (!ready.empty()) engine().progressed.notify_all();
  return !ready.empty();
}

// A short time slice lets this thread preempt ranks that spin on every CPU (Linux 6.12 and later).
void ask_for_prompt_wakeups() {
  struct {
    std::uint32_t size = sizeof(*this);
    std::uint32_t policy = SCHED_OTHER;
    std::uint64_t flags = 0;
    std::int32_t nice = ::nice(0);
    std::uint32_t priority = 0;
    std::uint64_t slice_ns = 100'000;
    std::uint64_t deadline_and_period[2] = {};
  } attributes;
  syscall(SYS_sched_setattr, 0, &attributes, 0);
  prctl(PR_SET_TIMERSLACK, 1000);
}

void serve() {
  ask_for_prompt_wakeups();
  const Lock lock;
  for (;;) {
    engine().submitted.wait(mutex(), [] { return !engine().held && !engine().pending.empty(); });
    run_due_work();
    if (engine().pending.empty()) continue;
    auto next = Clock::now() + kPollInterval;
    for (const auto& work : engine().pending) {
      if (work->due < next && can_start(*work)) next = work->due;
    }
    engine().submitted.wait_until(mutex(), next);
  }
}

void start_thread() {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread(serve).detach();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace

void Work::add_copy(const Extents& to, const Extents& from) {
  auto source = from.begin();
  std::size_t read = 0;
  for (const Extent& target : to) {
    for (std::size_t written = 0; written < target.length;) {
      if (read == source->length) ++source, read = 0;
      const std::size_t length = std::min({kPieceBytes, target.length - written, source->length - read});
      pieces.push_back({{target.region, target.offset + written, length},
                        {source->region, source->offset + read, length}});
      written += length;
      read += length;
    }
  }
}

void submit(const std::shared_ptr<Work>& work) {
  if (!std::exchange(engine().has_thread, true)) start_thread();
  const unsigned half = work->pieces.empty() && !work->computes ? 0 : settings().delay_us / 2;
  work->due = Clock::now() + std::chrono::microseconds(half + engine().random() % (half + 1));
  if (work->computes) work->due += std::chrono::microseconds(settings().slice_us);
  engine().pending.push_back(work);
  if (engine().pending.size() == 1) engine().submitted.notify_one();
}

void run_due_work() {
  while (!engine().held && !engine().pending.empty() && run_round(Clock::now())) {
  }
}

void wait_until(const std::function<bool()>& condition, Clock::time_point deadline) {
  while (!condition() && Clock::now() < deadline) {
    if (run_round(Clock::time_point::max())) continue;
    engine().progressed.wait_until(mutex(), std::min(deadline, Clock::now() + kPollInterval));
  }
}

bool finish(const std::shared_ptr<Work>& work) {
  if (!work) return true;
  // Only what it depends on may run early, or a wait on one stream would hide a missing wait on another.
  std::vector<Work*> needed{work.get()};
  while (!needed.empty()) {
    Work* next = needed.back();
    needed.pop_back();
    if (std::exchange(next->due, Clock::time_point::min()) == Clock::time_point::min()) continue;
    for (const auto& other : next->after) needed.push_back(other.get());
  }
  const auto awaited = std::shared_ptr<const Work>(work);  // the caller's pointer may change while we sleep
  while (!awaited->done) {
    if (!run_round(Clock::time_point::min())) engine().progressed.wait_for(mutex(), kPollInterval);
  }
  return !awaited->failed;
}

void wake_waiters() {
  if (!engine().pending.empty()) engine().submitted.notify_one();
  engine().progressed.notify_all();
}

void hold_work(bool hold) {
  engine().held = hold;
  wake_waiters();
}

bool work_is_held() { return engine().held; }

void run_application_kernel(bool running) {
  engine().kernel_runs = running;
  wake_waiters();
}

void wait_for_application_kernel(bool exclusive) {
  if (!engine().kernel_runs) return;
  engine().exclusive_calls += exclusive;
  engine().progressed.wait(mutex(), [] { return !engine().kernel_runs; });
  engine().exclusive_calls -= exclusive;
  engine().progressed.notify_all();
}

void wait_for_exclusive_calls() {
  engine().progressed.wait(mutex(), [] { return engine().exclusive_calls == 0; });
}

void abandon_work() { new (&engine()) Engine; }

}  // namespace skua::sim
