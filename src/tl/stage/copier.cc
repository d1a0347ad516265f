#include "tl/stage/copier.h"

#include <algorithm>
#include <array>

#include "base/log.h"

namespace skua::stage {
namespace {

// A batch finishes as a whole, so a larger one would hold up the next step of the pipeline.
constexpr std::size_t kBatchBytes = std::size_t{512} << 10;

ucs_status_t report(const Error& error) {
  log::error("a copy for a staged transfer failed: {}", error.message);
  return error.status;
}

}  // namespace

void Copier::add(CopyJob& job, const md::Allocation& user, md::Direction direction, Pool& pool,
                 std::size_t offset, std::uintptr_t device, std::size_t length) {
  const auto on_gpu = pool.pin(user, offset);
  Lane* lane = on_gpu ? lane_for(user, direction) : nullptr;
  ++unfinished_;
  if (lane == nullptr) {
    const Result<> copied = user.runtime->copy(user, direction, pool.at(offset), device, length);
    finish(job, copied ? UCS_OK : report(copied.error()));
    return;
  }
  job.copy = {pool.at(offset), *on_gpu, device, length};
  lane->waiting.push(job);
}

void Copier::submit() {
  for (Lane& lane : lanes_) {
    while (!lane.waiting.empty() &&
           lane.batches_submitted - lane.batches_finished < md::CopyQueue::kMaxInFlight) {
      submit_batch(lane);
    }
  }
}

void Copier::poll() {
  for (Lane& lane : lanes_) {
    if (lane.running.empty()) continue;
    const auto finished = lane.queue->finished();
    if (!finished) {
      const ucs_status_t status = report(finished.error());
      lane.queue.reset();
      lane.batches_submitted = lane.batches_finished = 0;
      finish_all(lane.running, status);
      finish_all(lane.waiting, status);
      continue;
    }
    lane.batches_finished = *finished;
    while (!lane.running.empty() && lane.running.front().batch < *finished)
      finish(lane.running.pop(), UCS_OK);
  }
}

void Copier::drain() {
  while (unfinished_ != 0) {
    submit();
    poll();
  }
}

Copier::Lane* Copier::lane_for(const md::Allocation& user, md::Direction direction) {
  auto lane = std::ranges::find_if(lanes_, [&](const Lane& known) {
    return known.runtime == user.runtime && known.context == user.context && known.direction == direction;
  });
  if (lane == lanes_.end()) lane = lanes_.insert(lane, Lane{user.runtime, user.context, direction});
  if (lane->queue == nullptr) {
    auto queue = user.runtime->create_queue(user, direction);
    if (!queue) {
      if (log::first_time("create a copy queue")) {
        log::warn("cannot queue copies, so they block and are slower: {}", queue.error().message);
      }
      return nullptr;
    }
    lane->queue = std::move(*queue);
  }
  return &*lane;
}

void Copier::submit_batch(Lane& lane) {
  std::array<md::Copy, md::CopyQueue::kMaxBatch> copies;
  Queue<CopyJob> jobs;
  for (std::size_t bytes = 0; !lane.waiting.empty() && jobs.size() < copies.size() && bytes < kBatchBytes;) {
    CopyJob& job = lane.waiting.pop();
    job.batch = lane.batches_submitted;
    bytes += job.copy.length;
    copies[jobs.size()] = job.copy;
    jobs.push(job);
  }
  if (const Result<> submitted = lane.queue->submit({copies.data(), jobs.size()}); !submitted) {
    finish_all(jobs, report(submitted.error()));
    return;
  }
  ++lane.batches_submitted;
  while (!jobs.empty()) lane.running.push(jobs.pop());
}

void Copier::finish(CopyJob& job, ucs_status_t status) {
  job.status = status;
  finished_.push(job);
  --unfinished_;
}

void Copier::finish_all(Queue<CopyJob>& jobs, ucs_status_t status) {
  while (!jobs.empty()) finish(jobs.pop(), status);
}

}  // namespace skua::stage
