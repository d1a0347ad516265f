#include "md/gpu/copy_scheduler.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "base/background.h"
#include "base/log.h"
#include "md/gpu/gatherer.h"
#include "md/gpu/queueing_delay.h"

namespace skua::md {
namespace {

using Clock = QueueingDelay::Clock;

// A batch costs some microseconds beyond its bytes, but finishes as a whole and so holds up the next step
// of a pipeline. It therefore grows with the work that a lane has, of which it takes a fixed share.
struct Batching {
  std::size_t least_bytes;
  std::size_t share;
  std::size_t enough_in_flight;  // while so many batches keep the GPU busy, small copies wait for company
  double bytes_per_microsecond;  // at the least, on a GPU that has nothing else to do
};
constexpr Batching kOverPcie{std::size_t{256} << 10, 6, 3, 10e3};
constexpr Batching kRelayed{std::size_t{16} << 20, 3, 2, 100e3};
constexpr Batching kMapped{std::size_t{256} << 20, 2, 2, 100e3};

// A GPU stores single words one after another. In short batches, their senders can go on sooner.
constexpr std::size_t kMostWords = 8;

// On a time-sliced GPU, a batch that starts late waits for another slice.
constexpr std::size_t kTooLargeToWait = std::size_t{8} << 20;

constexpr std::uint64_t kMostRoundsOfGathering = 64;
constexpr std::chrono::milliseconds kLongestProbe{10};  // nobody polls for longer than this
constexpr std::size_t kMostLanes = 32;                  // contexts come and go

struct Schedulers {
  std::mutex mutex;
  std::vector<CopyScheduler*> all;
};

Schedulers& schedulers() {
  static auto& process = *new Schedulers;  // outlives every exit handler
  return process;
}

Result<> copy_blocking(const CopyJob& job, Direction direction) {
  return job.user->runtime->copy(*job.user, direction, job.copy.host, job.copy.device, job.copy.length);
}

}  // namespace

// The copies that one queue can serve.
struct CopyScheduler::Lane {
  Result<> open() {
    const Direction direction = kind == Kind::to_host ? Direction::to_host : Direction::to_device;
    auto made = kind == Kind::within_gpus ? destination.runtime->create_device_queue(destination, source)
                                          : destination.runtime->create_queue(destination, direction);
    SKUA_TRY(made);
    queue = std::move(*made);
    submitted = finished = 0;
    return {};
  }
  const Batching& batching(const CopyJob& first) const {
    return kind != Kind::within_gpus ? kOverPcie : first.is_pipelined ? kRelayed : kMapped;
  }
  bool serves(const Allocation& user) const {
    return destination.context == user.context && destination.runtime == user.runtime;
  }
  bool has_unstarted() const { return !waiting.empty() || !suspects.empty(); }
  bool is_idle() const { return running.empty() && !has_unstarted(); }
  bool takes_probes() const { return queue != nullptr && queue->takes_probes(); }
  bool is_probing() const { return timing && timing->is_of_probe; }
  void record_wait(Clock::time_point now) {
    // A probe meets a kernel halfway on average. Batches that follow each other meet its beginning.
    const Clock::duration waited = timing->seen_running - timing->due;
    delay.record(timing->is_of_probe && waited >= QueueingDelay::kNegligible ? 2 * waited : waited, now);
  }

  // Of a batch that found the lane idle. Only a poll that finds it running counts: a late one is the
  // caller's delay.
  struct Timing {
    Clock::time_point due;
    Clock::time_point seen_running;
    bool is_of_probe = false;
  };

  Kind kind;
  Allocation destination;
  Allocation source;
  Gatherer gatherer = {};
  std::unique_ptr<CopyQueue> queue = {};  // null after a failure
  Queue<CopyJob> waiting = {};
  Queue<CopyJob> running = {};
  Queue<CopyJob> suspects = {};  // shared a batch that failed; each runs again alone
  std::size_t waiting_bytes = 0;
  std::size_t running_bytes = 0;
  std::uint64_t last_added = 0;  // the round
  std::uint64_t submitted = 0;
  std::uint64_t finished = 0;
  std::optional<Timing> timing = {};
  QueueingDelay delay{kind == Kind::within_gpus};
  std::string last_error = {};
};

CopyScheduler::CopyScheduler() {
  const std::lock_guard lock(schedulers().mutex);
  schedulers().all.push_back(this);
}

CopyScheduler::~CopyScheduler() {
  const std::lock_guard lock(schedulers().mutex);
  std::erase(schedulers().all, this);
}

void CopyScheduler::add(CopyJob& job, Direction direction, bool pinned) {
  const Allocation& user = *job.user;
  const Kind kind = direction == Direction::to_host ? Kind::to_host : Kind::to_device;
  if (Lane* lane = pinned ? lane_for(kind, user, user) : nullptr) return enqueue(*lane, job);

  ucs_status_t status = UCS_ERR_INVALID_ADDR;
  if (job.acquire()) {
    const Result<> copied = copy_blocking(job, direction);
    if (job.release()) status = copied ? UCS_OK : log::report(copied.error());
  }
  ++unfinished_;
  const std::lock_guard lock(mutex_);
  finish(job, status);
}

bool CopyScheduler::add_within_gpus(CopyJob& job, const Allocation& destination, const Allocation& source) {
  Lane* lane =
      destination.runtime == source.runtime ? lane_for(Kind::within_gpus, destination, source) : nullptr;
  if (lane != nullptr) enqueue(*lane, job);
  return lane != nullptr;
}

void CopyScheduler::enqueue(Lane& lane, CopyJob& job) {
  ++unfinished_;
  has_unstarted_ = true;
  job.round_ = lane.last_added = round_;
  lane.waiting.push(job);
  lane.waiting_bytes += job.copy.length;
}

CopyScheduler::Lane* CopyScheduler::lane_for(Kind kind, const Allocation& destination,
                                             const Allocation& source) {
  for (const auto& lane : lanes_) {
    if (lane->kind == kind && lane->serves(destination) && lane->source.context == source.context) {
      return lane.get();
    }
  }
  auto lane = std::make_unique<Lane>(Lane{kind, destination, source});
  if (const Result<> opened = lane->open(); !opened) {
    if (log::first_time(opened.error().message)) {
      log::at(kind == Kind::within_gpus ? log::Level::diag : log::Level::warn,
              "cannot queue copies, so they block and are slower: {}", opened.error().message);
    }
    return nullptr;
  }
  const std::lock_guard lock(mutex_);
  if (const auto idle = std::ranges::find_if(lanes_, &Lane::is_idle);
      lanes_.size() >= kMostLanes && idle != lanes_.end()) {
    background::dispose(std::move(*idle));
    lanes_.erase(idle);
  }
  return lanes_.emplace_back(std::move(lane)).get();
}

void CopyScheduler::submit(bool gather) {
  if (!has_unstarted_) return;
  const std::lock_guard lock(mutex_);
  for (const auto& lane : lanes_) submit(*lane, gather);
  has_unstarted_ = std::ranges::any_of(lanes_, &Lane::has_unstarted);
  ++round_;
}

void CopyScheduler::submit(Lane& lane, bool gather) {
  while (!lane.suspects.empty() && lane.running.empty()) submit_batch(lane, lane.suspects, 1, SIZE_MAX);
  if (lane.waiting.empty() || !lane.suspects.empty()) return;

  const Batching& batching = lane.batching(lane.waiting.front());
  const std::size_t most_bytes =
      std::max(batching.least_bytes, (lane.waiting_bytes + lane.running_bytes) / batching.share);
  const bool more_may_come = gather && lane.kind == Kind::within_gpus && lane.last_added == round_ &&
                             round_ - lane.waiting.front().round_ < kMostRoundsOfGathering;
  while (!lane.waiting.empty() && lane.suspects.empty()) {
    const bool words =
        lane.kind == Kind::to_device && lane.waiting.front().copy.length <= sizeof(std::uint64_t);
    const std::size_t most = words ? kMostWords : lane.queue ? lane.queue->max_batch() : CopyQueue::kMaxBatch;
    const bool full = lane.waiting_bytes >= most_bytes || lane.waiting.size() >= most;
    const std::size_t in_flight = lane.submitted - lane.finished;
    const bool is_large = full || lane.waiting_bytes >= kTooLargeToWait;
    if (in_flight >= (is_large ? CopyQueue::kMaxInFlight : batching.enough_in_flight)) break;
    if (more_may_come && !full) break;
    submit_batch(lane, lane.waiting, most, most_bytes);
  }
}

void CopyScheduler::submit_batch(Lane& lane, Queue<CopyJob>& from, std::size_t most_copies,
                                 std::size_t most_bytes) {
  Queue<CopyJob> jobs;
  std::size_t bytes = 0;
  bool crosses_gpus = false;
  batch_.clear();
  while (!from.empty() && jobs.size() < most_copies && bytes < most_bytes) {
    CopyJob& job = from.pop();
    if (&from == &lane.waiting) lane.waiting_bytes -= job.copy.length;
    if (!job.acquire()) {
      finish(job, UCS_ERR_INVALID_ADDR);
      continue;
    }
    bytes += job.copy.length;
    crosses_gpus |= job.crosses_gpus;
    batch_.push_back(job.copy);
    jobs.push(job);
  }
  if (jobs.empty()) return;

  Result<> started = lane.queue != nullptr ? Result<>() : lane.open();
  std::optional<Copy> whole;
  if (started && lane.kind == Kind::to_host) {
    whole = lane.gatherer.gather(batch_, *jobs.front().user, lane.submitted, lane.finished);
  }
  if (whole) batch_ = {*whole};
  if (started) started = lane.queue->submit(batch_);
  if (!started) return recover(lane, jobs, started.error());

  if (lane.submitted == lane.finished) {
    const Batching& link = crosses_gpus ? kOverPcie : lane.batching(jobs.front());
    const auto moving = static_cast<long>(static_cast<double>(bytes) / link.bytes_per_microsecond);
    const Clock::time_point due = Clock::now() + std::chrono::microseconds(moving);
    lane.timing = {due, due};
  }
  lane.running_bytes += bytes;
  while (!jobs.empty()) {
    CopyJob& job = jobs.pop();
    job.batch_ = lane.submitted;
    job.gathered_ = whole ? whole->host + (job.copy.device - whole->device) : nullptr;
    lane.running.push(job);
  }
  ++lane.submitted;
}

Queue<CopyJob> CopyScheduler::collect() {
  if (!busy() && !probing_) return {};
  const std::lock_guard lock(mutex_);
  for (const auto& lane : lanes_) {
    poll(*lane);
    has_unstarted_ |= lane->has_unstarted();
  }
  probing_ = probing_ && std::ranges::any_of(lanes_, &Lane::is_probing);
  unfinished_ -= finished_.size();
  return std::exchange(finished_, {});
}

void CopyScheduler::poll(Lane& lane) {
  if (lane.submitted == lane.finished) return;
  const Clock::time_point now = lane.timing ? Clock::now() : Clock::time_point();
  const auto finished = lane.queue->finished();
  if (!finished) {
    lane.queue.reset();
    lane.timing.reset();
    lane.submitted = lane.finished = lane.running_bytes = 0;
    return recover(lane, std::exchange(lane.running, {}), finished.error());
  }
  if (*finished == lane.finished) {
    if (lane.timing) lane.timing->seen_running = now;
    if (!lane.is_probing() || now - lane.timing->due < kLongestProbe) return;
  }
  if (lane.timing) lane.record_wait(now);
  lane.timing.reset();
  lane.last_error.clear();
  lane.finished = *finished;
  while (!lane.running.empty() && lane.running.front().batch_ < *finished) {
    CopyJob& job = lane.running.pop();
    lane.running_bytes -= job.copy.length;
    if (job.gathered_ != nullptr) std::memcpy(job.copy.host, job.gathered_, job.copy.length);
    finish(job, job.release() ? UCS_OK : UCS_ERR_INVALID_ADDR);
  }
}

// A driver does not say which copy failed, and the others may be other peers'.
void CopyScheduler::recover(Lane& lane, Queue<CopyJob> jobs, const Error& error) {
  if (jobs.size() == 1) {
    CopyJob& job = jobs.pop();
    const Direction direction = lane.kind == Kind::to_host ? Direction::to_host : Direction::to_device;
    const bool copied = lane.kind != Kind::within_gpus && copy_blocking(job, direction);
    if (std::exchange(lane.last_error, error.message) != error.message) {
      log::at(copied ? log::Level::warn : log::Level::error, "a GPU copy failed{}: {}",
              copied ? " and was made in a slower way" : "", error.message);
    }
    return finish(job, !job.release() ? UCS_ERR_INVALID_ADDR : copied ? UCS_OK : error.status);
  }
  while (!jobs.empty()) {
    CopyJob& job = jobs.pop();
    job.release();
    lane.suspects.push(job);
  }
}

void CopyScheduler::finish(CopyJob& job, ucs_status_t status) {
  job.status = status;
  finished_.push(job);
}

void CopyScheduler::cancel(const std::function<bool(const CopyJob&)>& unwanted) {
  const std::lock_guard lock(mutex_);
  const auto ends = [&](CopyJob& job) { return unwanted(job) && (finish(job, UCS_ERR_CANCELED), true); };
  for (const auto& lane : lanes_) {
    lane->suspects.remove_if(ends);
    lane->waiting.remove_if([&](CopyJob& job) {
      const bool ended = ends(job);
      if (ended) lane->waiting_bytes -= job.copy.length;
      return ended;
    });
  }
}

std::chrono::nanoseconds CopyScheduler::extra_delay_within(const Allocation& user) const {
  Clock::duration within{};
  Clock::duration staging{};
  for (const auto& lane : lanes_) {
    if (!lane->serves(user)) continue;
    Clock::duration& longest = lane->kind == Kind::within_gpus ? within : staging;
    longest = std::max(longest, lane->takes_probes() ? lane->delay.measured() : lane->delay.expected());
  }
  return std::max(within - staging, Clock::duration());
}

void CopyScheduler::adopt_delay(const Allocation& user, std::chrono::nanoseconds delay) {
  const std::lock_guard lock(mutex_);
  for (const auto& lane : lanes_) {
    if (lane->kind == Kind::within_gpus && lane->serves(user)) lane->delay.adopt(delay, Clock::now());
  }
}

void CopyScheduler::add_detour(const Allocation& user, std::chrono::nanoseconds extra, bool is_time_sliced) {
  const std::lock_guard lock(mutex_);
  for (const auto& lane : lanes_) {
    if (lane->kind != Kind::within_gpus || !lane->serves(user)) continue;
    lane->delay.add_detour(extra);
    if (lane->takes_probes() && lane->is_idle() && lane->submitted == lane->finished &&
        lane->delay.wants_probe(Clock::now(), is_time_sliced)) {
      probe(*lane);
    }
  }
}

void CopyScheduler::probe(Lane& lane) {
  if (!lane.queue->submit_probe()) return;
  const Clock::time_point now = Clock::now();
  lane.timing = {now, now, true};
  ++lane.submitted;
  probing_ = true;
}

void CopyScheduler::poll_all() {
  const std::lock_guard all_lock(schedulers().mutex);
  for (CopyScheduler* scheduler : schedulers().all) {
    if (scheduler->process_.inherited()) continue;
    const std::lock_guard lock(scheduler->mutex_);
    for (const auto& lane : scheduler->lanes_) scheduler->poll(*lane);
  }
}

}  // namespace skua::md
