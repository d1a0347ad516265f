// The flush of an interface, and which of UCP's calls is given an error.
//
// UCP flushes a worker by asking each interface, first in the application's call and then in each progress
// call. For a fence, and unless UCX_FLUSH_WORKER_EPS=n, it meanwhile flushes one endpoint after another, and
// drops their errors. It then also drops an interface's error, or frees the request that those flushes still
// refer to. So an error goes only to a call that passes it on, and is kept until there is one.
#include <algorithm>
#include <thread>

#include "base/ucx/flush_caller.h"
#include "tl/wire/interface.h"

namespace skua::wire {
namespace {

using ucx::FlushCaller;

constexpr std::chrono::milliseconds kWaitInFlush{25};

}  // namespace

// Where only the first answer can be an error, what is under way gets a short while to end before it. UCP
// asks no further interface after one that is busy, so this one waits, and answers, for all.
bool Interface::prepare_flush() {
  if (!shared_->flushes_endpoints() || process_.inherited()) return false;
  const auto& wires = shared_->interfaces();
  const auto is_awaited = [](Interface* wire) { return !wire->flush_gave_up_ && wire->may_still_fail(); };
  const auto waits = [&] {
    return std::ranges::any_of(wires, is_awaited) && std::ranges::none_of(wires, &Interface::has_error);
  };
  const auto advance = [&] {
    unsigned count = 0;
    for (Interface* wire : wires) {
      wire->flush_wire();
      count += wire->progress_deferring();
    }
    return count;
  };
  if (!waits()) return false;
  advance();  // so that the transfers run while we read the stack
  if (ucx::flush_caller() == FlushCaller::application) {
    const auto deadline = std::chrono::steady_clock::now() + kWaitInFlush;
    while (waits()) {
      if (advance() != 0) continue;
      if (std::chrono::steady_clock::now() > deadline ||
          std::ranges::any_of(wires, &Interface::has_deferred_too_much)) {
        for (Interface* wire : wires) wire->flush_gave_up_ = wire->stirred_ = true;
      }
      std::this_thread::yield();
    }
  }
  return std::ranges::any_of(wires, [](Interface* wire) { return !wire->deferred_.empty(); });
}

ucs_status_t Interface::flush(unsigned /*flags*/) {
  if (process_.inherited()) return UCS_OK;
  has_just_posted_ = false;
  const ucs_status_t status = flush_wire() && is_flushed() ? UCS_OK : UCS_INPROGRESS;
  const auto& wires = shared_->interfaces();
  if (status == UCS_OK ? !has_error() : std::ranges::none_of(wires, &Interface::has_error)) return status;

  const FlushCaller caller = ucx::flush_caller();
  if (caller == FlushCaller::fence || (caller == FlushCaller::progress && shared_->flushes_endpoints()))
    return status;
  ucs_status_t first = UCS_OK;
  const auto note = [&](ucs_status_t error) { first = first != UCS_OK ? first : error; };
  for (Interface* wire : wires) {
    note(wire->engine_.take_error());
    for (Endpoint* endpoint : wire->staging_) note(endpoint->origin_.take_error());
  }
  return first;
}

// An endpoint's flush that follows an operation, with no progress call between them, is the application's.
// One that was refused at once gives progress nothing to do, so with an error at hand only the stack can
// tell.
bool Interface::may_drop_endpoint_error(bool has_error) const {
  return shared_->flushes_endpoints() && (has_error || !has_just_posted_) &&
         ucx::flush_caller() != FlushCaller::application;
}

bool Interface::has_error() const {
  const auto has_one = [](const Endpoint* endpoint) { return endpoint->origin_.error != UCS_OK; };
  return engine_.has_error() || std::ranges::any_of(staging_, has_one);
}

bool Interface::is_flushed() const {
  if (engine_.has_transfers() || deferred_.has_completions()) return false;
  // UCP takes its worker for flushed once the interfaces are, so its queued requests count as under way.
  const auto has_queued = [](const Endpoint* endpoint) {
    return !endpoint->pending_.empty() && !endpoint->reported_ && !endpoint->destroyed_;
  };
  return attending_.empty() && std::ranges::none_of(attention_, has_queued);
}

}  // namespace skua::wire
