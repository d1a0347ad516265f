#include "tl/wire/worker.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>

#include "base/background.h"
#include "base/log.h"
#include "base/ucx/boundary.h"
#include "tl/wire/interface.h"
#include "tl/wire/ucp_settings.h"

namespace skua::wire {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using ucx::WorkerLock;

// The responder takes over from a worker that has not progressed for this long.
constexpr int kTickMilliseconds = 2;

// It spins for so long after its last work, since a pipeline's next step is that near, and then naps.
constexpr std::chrono::microseconds kSpin = 100us;
constexpr std::chrono::microseconds kNapForGpu = 50us;

struct Workers {
  std::mutex mutex;
  std::map<uct_worker_h, std::weak_ptr<Worker>> all;
};

Workers& workers() {
  static auto& process = *new Workers;  // outlives every exit handler
  return process;
}

}  // namespace

std::shared_ptr<Worker> Worker::of(uct_worker_h worker, const Settings& settings) {
  static std::once_flag once;
  std::call_once(once, [] { std::atexit(stop_all_at_exit); });
  const std::lock_guard lock(workers().mutex);
  std::erase_if(workers().all, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<Worker> shared = workers().all[worker].lock();
  if (shared == nullptr) workers().all[worker] = shared = std::make_shared<Worker>(settings);
  return shared;
}

// GPU drivers unload in their own exit handlers, which were registered earlier and so run later.
void Worker::stop_all_at_exit() {
  const std::lock_guard lock(workers().mutex);
  for (const auto& [key, entry] : workers().all) {
    if (const auto worker = entry.lock()) worker->stop_responder();
  }
}

Worker::Worker(const Settings& settings)
    : pool_bytes_(settings.stage_bytes), flushes_endpoints_(UcpSettings().flushes_endpoints()) {
  if (!settings.responder_thread) return;
  try {
    interruption_ = PrivateDescriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (!interruption_) throw std::system_error(errno, std::generic_category(), "eventfd");
    responder_ = background::start_thread("skua-responder", [this] { respond(); });
  } catch (const std::system_error& error) {
    log::warn("cannot start the responder thread, so peers are served only while the worker progresses: {}",
              error.what());
  }
}

Worker::~Worker() {
  stop_responder();
  host_pool_.reset();
  background::drain();
}

void Worker::stop_responder() {
  if (!has_responder()) return;
  if (process_.inherited()) {
    new (&responder_) std::thread;  // the thread is the parent's
    return;
  }
  stopping_ = true;
  eventfd_write(interruption_.get(), 1);
  responder_.join();
}

Result<std::shared_ptr<transfer::HostPool>> Worker::host_pool() {
  if (host_pool_ != nullptr) return host_pool_;
  auto made = transfer::HostPool::create(pool_bytes_);
  if (made) host_pool_ = *made;
  return made;
}

void Worker::add(Interface& interface) {
  interfaces_.push_back(&interface);
  if (engaged_) interface.engage();
  wake_responder();
}

void Worker::remove(Interface& interface) {
  std::erase(interfaces_, &interface);
  wake_responder();
}

void Worker::engage() {
  if (std::exchange(engaged_, true)) return;
  for (Interface* interface : interfaces_) interface->engage();
}

unsigned Worker::resume() {
  wake_responder();
  unsigned count = 0;
  for (Interface* interface : interfaces_) count += interface->run_deferred();
  return count;
}

void Worker::interrupt_responder() {
  responder_asleep_ = false;
  eventfd_write(interruption_.get(), 1);
}

void Worker::respond() {
  std::vector<pollfd> none;
  while (!stopping_) {
    serve_until_resumed();
    lock_.mark();
    sleep(none, kTickMilliseconds);
  }
}

void Worker::serve_until_resumed() {
  std::vector<pollfd> descriptors;
  Clock::time_point last_work;
  lock_.was_asked_for();
  while (!stopping_ && !lock_.was_asked_for() && lock_.try_take(WorkerLock::kMarked)) {
    responder_asleep_ = false;
    const Activity activity = ucx::guarded([&] { return serve_once(); });
    const Clock::time_point now = Clock::now();
    if (activity == Activity::working) last_work = now;
    const bool spins = now - last_work < kSpin;
    const auto is_armed = [](Interface* interface) { return interface->arm_responder(); };
    const bool sleeps = activity == Activity::idle && !spins &&
                        ucx::guarded([&] { return std::ranges::all_of(interfaces_, is_armed); });
    descriptors.clear();
    for (Interface* interface : interfaces_)
      descriptors.push_back({interface->events().responder_fd(), POLLIN, 0});
    responder_asleep_ = sleeps;
    lock_.leave(WorkerLock::kMarked);

    if (activity == Activity::held_up) return;
    if (sleeps) {
      sleep(descriptors, -1);
    } else if (!spins) {
      std::this_thread::sleep_for(kNapForGpu);
    }
  }
}

Worker::Activity Worker::serve_once() {
  Activity activity = Activity::idle;
  for (Interface* interface : interfaces_) {
    if (interface->has_deferred_too_much()) return Activity::held_up;
    if (interface->progress_deferring() != 0) activity = Activity::working;
    if (activity == Activity::idle && interface->is_copying()) activity = Activity::waiting_for_gpu;
  }
  return activity;
}

void Worker::sleep(std::vector<pollfd>& descriptors, int milliseconds) {
  descriptors.push_back({interruption_.get(), POLLIN, 0});
  poll(descriptors.data(), descriptors.size(), milliseconds);
  eventfd_t count = 0;
  if (descriptors.back().revents != 0) eventfd_read(interruption_.get(), &count);
  descriptors.pop_back();
}

}  // namespace skua::wire
