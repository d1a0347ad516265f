#include "tl/wire/interface.h"

#include <algorithm>

namespace skua::wire {
namespace {

using namespace std::chrono_literals;

constexpr std::chrono::microseconds kShortestNap = 50us;
constexpr std::chrono::microseconds kLongestNap = 2ms;
constexpr std::chrono::microseconds kStalledNap = 1ms;  // room on a wire may come without an event
constexpr unsigned kPollsOfBusyWorker = 16;

}  // namespace

Error too_long(const char* operation, std::size_t length, std::size_t limit) {
  return fail(UCS_ERR_INVALID_PARAM, "{} bytes are more than the {} that this {} can carry", length, limit,
              operation);
}

Interface::Interface(const ucx::InterfaceArguments& arguments, const uct_iface_ops_t& data_path,
                     Events events, transfer::PoolSource pool)
    : ucx::Interface(arguments, data_path),
      events_(std::move(events)),
      engine_(registry(), counters_, std::move(pool)) {}

unsigned Interface::follow_up(unsigned count) {
  stirred_ = engine_.has_work() || !attention_.empty();
  if (stirred_) {
    due_ = false;
    count += engine_.progress();
    if (!attention_.empty()) count += run_attention();
    due_ |= count != 0;
  }
  if (progress_enabled()) [[likely]]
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
  if (is_due() || engine_.is_running() || !prepare_to_sleep(events)) return UCS_ERR_BUSY;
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

ucs_status_t Interface::flush(unsigned /*flags*/) {
  const bool busy =
      std::ranges::any_of(staging_, [](const Endpoint* endpoint) { return endpoint->is_staging(); });
  if (busy) return UCS_INPROGRESS;
  // UCP takes its worker for flushed once the interfaces are, so its queued requests count as under way.
  const auto has_queued = [](const Endpoint* endpoint) {
    return !endpoint->pending_.empty() && !endpoint->reported_ && !endpoint->destroyed_;
  };
  if (!attending_.empty() || std::ranges::any_of(attention_, has_queued)) return UCS_INPROGRESS;
  for (Endpoint* endpoint : staging_) {
    if (endpoint->link_ == nullptr || endpoint->failure_ != UCS_OK) continue;
    if (const ucs_status_t status = endpoint->link_->take_unreported_error(); status != UCS_OK) return status;
  }
  return UCS_OK;
}

ucs_status_t Interface::fence() {
  for (Endpoint* endpoint : staging_) endpoint->fence_staged();
  return UCS_OK;
}

void Interface::fail_endpoints_to(std::uint64_t peer, const Error& complaint) {
  const Error error =
      fail(complaint.status, "a peer could not complete a transfer with this process: {}", complaint.message);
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
  due_ = true;
  return engine();
}

void Interface::forget_staging(Endpoint& endpoint) { staging_.erase(&endpoint); }

void Interface::attend_to(Endpoint& endpoint) {
  due_ = stirred_ = true;
  if (endpoint.listed_) return;
  attention_.push_back(&endpoint);
  endpoint.listed_ = true;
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
