#include "tl/copy/channel.h"

#include <array>

#include "base/log.h"
#include "base/ucx/interface.h"

namespace skua::tl::copy {
namespace {

// From here on a copy keeps the engine busy for longer than the call that starts it.
constexpr std::size_t kWorthItsOwnCall = std::size_t{64} << 10;

}  // namespace

void Channel::add(const md::Copy& copy, uct_completion_t* completion) {
  operations_.push_back({copy, completion, UINT64_MAX});
  ++waiting_;
  if (submitted_ == finished_ || copy.length >= kWorthItsOwnCall) submit_waiting();
}

void Channel::add_flush(uct_completion_t* completion) { add({}, completion); }

void Channel::submit_waiting() {
  while (waiting_ != 0 && !broken() && submitted_ - finished_ < md::CopyQueue::kMaxInFlight) {
    const auto first = operations_.end() - static_cast<std::ptrdiff_t>(waiting_);
    const auto last = first + static_cast<std::ptrdiff_t>(std::min(waiting_, md::CopyQueue::kMaxBatch));
    std::array<md::Copy, md::CopyQueue::kMaxBatch> batch;
    std::size_t count = 0;
    for (auto operation = first; operation != last; ++operation) {
      if (operation->copy.length != 0) batch[count++] = operation->copy;
    }
    if (count != 0) {
      if (const auto started = queue_->submit({batch.data(), count}); !started) {
        failure_ = log::report(started.error());
        return;
      }
      ++submitted_;
    }
    for (auto operation = first; operation != last; ++operation, --waiting_) operation->batches = submitted_;
  }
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
