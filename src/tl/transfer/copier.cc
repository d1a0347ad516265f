#include "tl/transfer/copier.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/log.h"

namespace skua::transfer {
namespace {

// A batch costs some microseconds beyond its bytes, but finishes as a whole and so holds up the next step
// of the pipeline. It therefore grows with the work that a lane has, of which it takes a fixed share.
constexpr std::size_t kLeastBatchBytes = std::size_t{256} << 10;
constexpr std::size_t kBatchShare = 6;

// While so many batches keep the GPU busy, small copies wait for company.
constexpr std::size_t kEnoughBatches = 3;

// A GPU stores single words one after another. In short batches, their senders can go on sooner.
constexpr std::size_t kMostWords = 8;

std::size_t most_copies_like(const CopyJob& job, md::Direction direction) {
  const bool is_word = direction == md::Direction::to_device && job.copy.length <= sizeof(std::uint64_t);
  return is_word ? kMostWords : md::CopyQueue::kMaxBatch;
}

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
  job.user = user;
  lane->waiting.push(job);
  lane->waiting_bytes += length;
}

void Copier::submit() {
  for (Lane& lane : lanes_) {
    const std::size_t batch_bytes =
        std::max(kLeastBatchBytes, (lane.waiting_bytes + lane.running_bytes) / kBatchShare);
    while (!lane.waiting.empty()) {
      const std::size_t in_flight = lane.batches_submitted - lane.batches_finished;
      const std::size_t most = most_copies_like(lane.waiting.front(), lane.direction);
      const bool full = lane.waiting_bytes >= batch_bytes || lane.waiting.size() >= most;
      if (in_flight >= (full ? md::CopyQueue::kMaxInFlight : kEnoughBatches)) break;
      submit_batch(lane, most, batch_bytes);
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
      lane.waiting_bytes = lane.running_bytes = 0;
      finish_all(lane.running, status);
      finish_all(lane.waiting, status);
      continue;
    }
    lane.batches_finished = *finished;
    while (!lane.running.empty() && lane.running.front().batch < *finished) {
      CopyJob& job = lane.running.pop();
      lane.running_bytes -= job.copy.length;
      if (job.gathered != nullptr) std::memcpy(job.copy.host, job.gathered, job.copy.length);
      finish(job, UCS_OK);
    }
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

void Copier::submit_batch(Lane& lane, std::size_t most_copies, std::size_t batch_bytes) {
  std::array<md::Copy, md::CopyQueue::kMaxBatch> copies;
  Queue<CopyJob> jobs;
  std::size_t bytes = 0;
  while (!lane.waiting.empty() && jobs.size() < most_copies && bytes < batch_bytes) {
    CopyJob& job = lane.waiting.pop();
    job.batch = lane.batches_submitted;
    bytes += job.copy.length;
    copies[jobs.size()] = job.copy;
    jobs.push(job);
  }
  lane.waiting_bytes -= bytes;
  std::span<const md::Copy> batch(copies.data(), jobs.size());
  std::optional<md::Copy> whole;
  if (lane.direction == md::Direction::to_host) {
    whole = lane.gatherer.gather(batch, jobs.front().user, lane.batches_submitted, lane.batches_finished);
  }
  if (const Result<> submitted = lane.queue->submit(whole ? std::span<const md::Copy>(&*whole, 1) : batch);
      !submitted) {
    finish_all(jobs, report(submitted.error()));
    return;
  }
  ++lane.batches_submitted;
  lane.running_bytes += bytes;
  while (!jobs.empty()) {
    CopyJob& job = jobs.pop();
    job.gathered = whole ? whole->host + (job.copy.device - whole->device) : nullptr;
    lane.running.push(job);
  }
}

void Copier::finish(CopyJob& job, ucs_status_t status) {
  job.status = status;
  finished_.push(job);
  --unfinished_;
}

void Copier::finish_all(Queue<CopyJob>& jobs, ucs_status_t status) {
  while (!jobs.empty()) finish(jobs.pop(), status);
}

}  // namespace skua::transfer
