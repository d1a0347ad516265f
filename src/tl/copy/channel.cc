#include "tl/copy/channel.h"

#include <array>

#include "base/log.h"
#include "base/ucx/interface.h"

namespace skua::tl::copy {
namespace {

// Each batch costs the engine some 5 us beyond its bytes. So while it has this many to work on, copies
// gather,
constexpr std::uint64_t kEnoughInFlight = 2;
// but only up to here: a batch finishes as a whole, and would hold up UCP's pipeline.
constexpr std::size_t kBatchBytes = std::size_t{1} << 20;
constexpr std::size_t kWorthItsOwnCall = std::size_t{64} << 10;

}  // namespace

void Channel::add(const md::Copy& copy, uct_completion_t* completion) {
  operations_.push_back({copy, completion, UINT64_MAX});
  ++waiting_;
  waiting_bytes_ += copy.length;
  if (submitted_ == finished_ || waiting_bytes_ >= kWorthItsOwnCall) submit_waiting();
}

void Channel::add_flush(uct_completion_t* completion) { add({}, completion); }

void Channel::submit_waiting() {
  while (waiting_ != 0 && !broken()) {
    const bool full_batch = waiting_ >= md::CopyQueue::kMaxBatch || waiting_bytes_ >= kBatchBytes;
    if (submitted_ - finished_ >= (full_batch ? md::CopyQueue::kMaxInFlight : kEnoughInFlight)) return;
    submit_batch();
  }
}

void Channel::submit_batch() {
  std::array<md::Copy, md::CopyQueue::kMaxBatch> batch;
  std::size_t count = 0;
  std::size_t bytes = 0;
  const auto first = operations_.end() - static_cast<std::ptrdiff_t>(waiting_);
  auto last = first;
  for (; last != operations_.end() && count < batch.size() && bytes < kBatchBytes; ++last) {
    if (last->copy.length != 0) batch[count++] = last->copy;
    bytes += last->copy.length;
  }
  if (count != 0) {
    if (const auto started = queue_->submit({batch.data(), count}); !started) {
      failure_ = log::report(started.error());
      return;
    }
    ++submitted_;
  }
  for (auto operation = first; operation != last; ++operation, --waiting_) operation->batches = submitted_;
  waiting_bytes_ -= bytes;
}

void Channel::poll() {
  if (finished_ == submitted_) return;
  const auto finished = queue_->finished();
  if (finished) {
    finished_ = *finished;
  } else {
    failure_ = log::report(finished.error());
    submitted_ = finished_;
  }
}

unsigned Channel::progress() {
  poll();
  submit_waiting();
  unsigned completed = 0;
  for (; !operations_.empty(); ++completed) {
    const Operation operation = operations_.front();
    const bool done = operation.batches <= finished_;
    if (!done && !(broken() && finished_ == submitted_)) break;
    operations_.pop_front();
    waiting_ = std::min(waiting_, operations_.size());
    ucx::complete(operation.completion, done ? UCS_OK : failure_);
  }
  return completed;
}

ucs_status_t Channel::drain() {
  for (submit_waiting(); finished_ != submitted_; submit_waiting()) poll();
  return failure_;
}

}  // namespace skua::tl::copy
