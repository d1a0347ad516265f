#include "tl/rc/resolver.h"

#include "base/background.h"
#include "base/ucx/boundary.h"

namespace skua::rc {
namespace {

constexpr std::size_t kMostThreads = 16;

}  // namespace

void Resolver::run(std::function<void()> job, bool is_retry) {
  const std::lock_guard lock(mutex_);
  if (stopped_) return;
  (is_retry ? retries_ : first_tries_).push_back(std::move(job));
  threads_.remove_if([](Thread& each) {
    if (each.finished) each.thread.join();
    return each.finished;
  });
  if (threads_.size() >= (is_retry ? kMostThreads / 2 : kMostThreads)) return;
  std::list<Thread> added(1);
  added.front().thread =
      background::start_thread("skua-resolve", [this, &self = added.front()] { work(self); });
  threads_.splice(threads_.end(), added);
}

void Resolver::work(Thread& self) {
  std::unique_lock lock(mutex_);
  while (!stopped_ && !(first_tries_.empty() && retries_.empty())) {
    auto& jobs = first_tries_.empty() ? retries_ : first_tries_;
    const std::function<void()> job = std::move(jobs.front());
    jobs.pop_front();
    lock.unlock();
    ucx::guarded(job);
    lock.lock();
  }
  self.finished = true;
}

void Resolver::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
  }
  for (Thread& each : threads_) each.thread.join();
  threads_.clear();
}

}  // namespace skua::rc
