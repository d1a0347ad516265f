#include "tl/wire/interface.h"

#include <algorithm>

namespace skua::wire {
namespace {

using namespace std::chrono_literals;

constexpr std::chrono::microseconds kShortestNap = 50us;
constexpr std::chrono::microseconds kLongestNap = 2ms;
constexpr std::chrono::microseconds kStalledNap = 1ms;  // room on a wire may come without an event
constexpr unsigned kPollsOfBusyWorker = 16;

// Beyond this many bytes of messages for a worker that is away, its peers wait for room on the wire.
constexpr std::size_t kMostDeferredBytes = std::size_t{4} << 20;

}  // namespace

Error too_long(const char* operation, std::size_t length, std::size_t limit) {
  return fail(UCS_ERR_INVALID_PARAM, "{} bytes are more than the {} that this {} can carry", length, limit,
              operation);
}

Interface::Interface(const ucx::InterfaceArguments& arguments, const uct_iface_ops_t& data_path,
                     Events events, transfer::PoolSource pool)
    : ucx::Interface(arguments, data_path),
      shared_(Worker::of(worker, registry().settings())),
      events_(std::move(events)),
      engine_(registry(), counters_, std::move(pool)) {
  share_lock(shared_->lock());
  // Until there is a connection the responder listens, and a job on host memory pays nothing for this wire.
  if (shared_->has_responder()) progress_only_when_kept();
  if (shared_->has_responder() && !domain().carries_host()) poll_lazily();
}

void Interface::activate() {
  const ucx::WorkerLock::Guard guard(lock());
  shared_->add(*this);
}

void Interface::destroy() {
  const std::shared_ptr<Worker> shared = shared_;
  const ucx::WorkerLock::Guard guard(lock());
  shared->remove(*this);
  delete this;
}

void Interface::advertise_atomics(uct_iface_attr_t& attributes) {
  constexpr std::uint64_t kAll = UCS_MASK(UCT_ATOMIC_OP_LAST);
  constexpr std::uint64_t kPosted = kAll & ~(UCS_BIT(UCT_ATOMIC_OP_SWAP) | UCS_BIT(UCT_ATOMIC_OP_CSWAP));
  attributes.cap.atomic32 = attributes.cap.atomic64 = {kPosted, kAll};
}

unsigned Interface::progress_deferring() {
  const ucx::DeferredCalls::Scope scope(deferred_, *this);
  const unsigned count = progress();
  if (!deferred_.empty() || (count != 0 && !attention_.empty())) events_.signal_worker(true);
  return count;
}

unsigned Interface::run_deferred() {
  events_.signal_worker(false);
  return deferred_.run(*this);
}

bool Interface::has_deferred_too_much() const { return deferred_.message_bytes() > kMostDeferredBytes; }

bool Interface::arm_responder() {
  const ucx::DeferredCalls::Scope scope(deferred_, *this);
  events_.clear_timer();
  // The timer that the worker has set for these may be the one that was just cleared.
  if (!attention_.empty()) events_.signal_worker(true);
  if (!prepare_to_sleep(UCT_EVENT_SEND_COMP | UCT_EVENT_RECV)) return false;
  if (engine_.has_work()) events_.wake_within(kStalledNap);
  return true;
}

unsigned Interface::follow_up(unsigned count) {
  stirred_ = engine_.has_work() || !attention_.empty() || flush_gave_up_;
  if (stirred_) {
    stay_alert();
    due_ = false;
    count += engine_.progress();
    flush_gave_up_ = flush_gave_up_ && may_still_fail();
    if (!attention_.empty() && !is_deferring()) count += run_attention();
    due_ |= count != 0;
    has_just_posted_ = false;
  }
  if (progress_enabled() || is_deferring()) [[likely]]
    return count;

  // UCP believes that we are armed, and may go to sleep without asking.
  ++polls_since_arm_;
  if (count != 0 && !std::exchange(worked_lately_, true)) events_.wake_within(std::max(nap_, kShortestNap));
  return count;
}

ucs_status_t Interface::arm(unsigned events) {
  events_.clear_timer();
  if (!progress_enabled()) return arm_unattended(events);
  // What can go on at once must not wait for the timer.
  if (!deferred_.empty() || is_due() || engine_.is_running() || !prepare_to_sleep(events))
    return UCS_ERR_BUSY;
  if (engine_.has_work() || !attention_.empty()) events_.wake_within(kStalledNap);
  return UCS_OK;
}

// Here "busy" would not keep the worker awake, so a timer stands in for the events that copies do not raise.
// It also spares peers a system call for each message to a worker that is polling anyway.
ucs_status_t Interface::arm_unattended(unsigned events) {
  const bool polling = std::exchange(polls_since_arm_, 0) > kPollsOfBusyWorker;
  nap_ = polling ? std::clamp(2 * nap_, kShortestNap, kLongestNap) : kShortestNap;
  if (std::exchange(worked_lately_, false) || is_due() || engine_.is_running() || !prepare_to_sleep(events)) {
    events_.wake_within(nap_);
  } else if (engine_.has_work() || !attention_.empty()) {
    events_.wake_within(kStalledNap);
  }
  return UCS_OK;
}

ucs_status_t Interface::fence() {
  for (Endpoint* endpoint : staging_) endpoint->fence_staged();
  return UCS_OK;
}

void Interface::fail_endpoints_to(std::uint64_t peer, const Error& notice) {
  const Error error =
      fail(notice.status, "a peer could not complete a transfer with this process: {}", notice.message);
  const std::lock_guard lock(endpoints_mutex_);
  for (Endpoint* endpoint : endpoints_) {
    if (endpoint->peer() == peer) endpoint->fail(error);
  }
}

void Interface::shut_down() {
  for (Endpoint* endpoint : std::exchange(attention_, {})) {
    if (endpoint->destroyed_) delete endpoint;
  }
}

transfer::Engine& Interface::engine_for(Endpoint& endpoint) {
  if (!endpoint.has_staged_) endpoint.has_staged_ = staging_.insert(&endpoint).second;
  due_ = has_just_posted_ = true;
  stay_alert();
  shared_->wake_responder();
  return engine();
}

void Interface::forget_staging(Endpoint& endpoint) { staging_.erase(&endpoint); }

void Interface::attend_to(Endpoint& endpoint) {
  due_ = stirred_ = true;
  stay_alert();
  if (endpoint.listed_) return;
  attention_.push_back(&endpoint);
  endpoint.listed_ = true;
  shared_->engage();
  if (!progress_enabled()) events_.wake_within(kShortestNap);
}

unsigned Interface::run_attention() {
  unsigned count = 0;
  attending_.swap(attention_);
  for (Endpoint* endpoint : attending_) {
    if (!endpoint->destroyed_) count += endpoint->attend();
    if (endpoint->destroyed_) {
      delete endpoint;
    } else if (!endpoint->pending_.empty() || (endpoint->failure_ != UCS_OK && !endpoint->reported_)) {
      attention_.push_back(endpoint);
    } else {
      endpoint->listed_ = false;
    }
  }
  attending_.clear();
  return count;
}

}  // namespace skua::wire
