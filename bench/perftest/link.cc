#include "perftest/link.h"

#include <fmt/core.h>
#include <poll.h>
#include <sched.h>

#include <algorithm>
#include <cstring>

namespace skua::perftest {
namespace {

using namespace std::chrono_literals;

constexpr ucp_tag_t kTag = 0x736b7561;
constexpr unsigned kAmId = 1;
constexpr ucp_request_param_t kNoParameters{};
constexpr std::uint64_t kPollsBetweenChecks = 32;

Request started(const char* call, ucs_status_ptr_t handle) {
  if (UCS_PTR_IS_ERR(handle)) require(UCS_PTR_STATUS(handle), call);
  return {call, handle};
}

}  // namespace

void require(ucs_status_t status, const char* call) {
  if (status != UCS_OK)
    throw std::runtime_error(fmt::format("{} failed: {}", call, ucs_status_string(status)));
}

Link::Link(Control& control, Watchdog& watchdog, const Connection& connection, bool is_client)
    : control_(control), watchdog_(watchdog), connection_(connection), is_client_(is_client) {
  create_worker(connection.features | (connection.sleep ? UCP_FEATURE_WAKEUP : 0));

  ucp_worker_attr_t attributes{};
  attributes.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS;
  require(ucp_worker_query(worker_.get(), &attributes), "ucp_worker_query");
  const std::string address(reinterpret_cast<const char*>(attributes.address), attributes.address_length);
  ucp_worker_release_address(worker_.get(), attributes.address);
  tell({Kind::address, {}, address});
  const Message peer = await(Kind::address);
  if (is_client || connection.server_sends) connect(peer.bytes);
}

void Link::create_worker(std::uint64_t features) {
  ucp_params_t context_params{};
  context_params.field_mask = UCP_PARAM_FIELD_FEATURES;
  context_params.features = features;
  ucp_context_h context = nullptr;
  // The oldest API that skua runs on: UCP warns if a program asks for a later one than its own.
  require(ucp_init_version(1, 18, &context_params, nullptr, &context), "ucp_init");
  context_.reset(context);

  const ucp_worker_params_t worker_params{};
  ucp_worker_h worker = nullptr;
  require(ucp_worker_create(context, &worker_params, &worker), "ucp_worker_create");
  worker_.reset(worker);
  if ((features & UCP_FEATURE_AM) == 0) return;

  ucp_am_handler_param_t handler{};
  handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                       UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG;
  handler.id = kAmId;
  handler.flags = UCP_AM_FLAG_WHOLE_MSG | UCP_AM_FLAG_PERSISTENT_DATA;
  handler.cb = on_message;
  handler.arg = this;
  require(ucp_worker_set_am_recv_handler(worker, &handler), "ucp_worker_set_am_recv_handler");
}

void Link::connect(const std::string& address) {
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
  params.address = reinterpret_cast<const ucp_address_t*>(address.data());
  if (connection_.peer_failure_mode) {
    params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler.arg = &endpoint_status_;
    params.err_handler.cb = [](void* target, ucp_ep_h, ucs_status_t status) {
      *static_cast<ucs_status_t*>(target) = status;
    };
  }
  require(ucp_ep_create(worker_.get(), &params, &endpoint_), "ucp_ep_create");
  flush();
}

void Link::disconnect() {
  // Closing may need the peer's worker, and the peer's closing may look like a failure here.
  flush();
  tell();
  await();
  connection_.peer_failure_mode = false;
  if (endpoint_ != nullptr) {
    ucs_status_ptr_t closing = ucp_ep_close_nbx(std::exchange(endpoint_, nullptr), &kNoParameters);
    if (UCS_PTR_IS_PTR(closing)) {
      wait_until([&] { return ucp_request_check_status(closing) != UCS_INPROGRESS; });
      ucp_request_free(closing);
    }
  }
  watchdog_.release_peer();
  tell();
  await();
}

ucs_status_t Link::on_message(void* link, const void* header, std::size_t header_length, void* data,
                              std::size_t length, const ucp_am_recv_param_t*) {
  std::uint64_t number = 0;
  std::memcpy(&number, header, std::min(header_length, sizeof number));
  static_cast<Link*>(link)->arrivals_.push_back({number, data, length});
  return UCS_INPROGRESS;
}

void Link::expect_stream(bool stream) { parameters_.op_attr_mask = stream ? UCP_OP_ATTR_FLAG_MULTI_SEND : 0; }

Request Link::send(Operation operation, std::span<const std::byte> from, const std::uint64_t& number) {
  if (operation == Operation::tag) {
    return started("ucp_tag_send_nbx",
                   ucp_tag_send_nbx(endpoint_, from.data(), from.size(), kTag, &parameters_));
  }
  return started("ucp_am_send_nbx", ucp_am_send_nbx(endpoint_, kAmId, &number, sizeof number, from.data(),
                                                    from.size(), &parameters_));
}

Request Link::receive(Operation operation, std::span<std::byte> to, std::uint64_t number) {
  if (operation == Operation::tag) {
    return started("ucp_tag_recv_nbx",
                   ucp_tag_recv_nbx(worker_.get(), to.data(), to.size(), kTag, ~ucp_tag_t{0}, &parameters_));
  }
  // Active messages may overtake one another.
  auto found = arrivals_.end();
  wait_until([&] {
    found = std::find_if(arrivals_.begin(), arrivals_.end(),
                         [&](const Arrival& arrival) { return arrival.number == number; });
    return found != arrivals_.end();
  });
  const Arrival arrival = *found;
  arrivals_.erase(found);
  if (arrival.length != to.size()) {
    throw std::runtime_error(fmt::format("a message of {} bytes arrived with {}", to.size(), arrival.length));
  }
  return started("ucp_am_recv_data_nbx",
                 ucp_am_recv_data_nbx(worker_.get(), arrival.descriptor, to.data(), to.size(), &parameters_));
}

Request Link::put(std::span<const std::byte> from, std::uint64_t address, ucp_rkey_h key) {
  return started("ucp_put_nbx", ucp_put_nbx(endpoint_, from.data(), from.size(), address, key, &parameters_));
}

Request Link::get(std::span<std::byte> to, std::uint64_t address, ucp_rkey_h key) {
  return started("ucp_get_nbx", ucp_get_nbx(endpoint_, to.data(), to.size(), address, key, &parameters_));
}

void Link::finish(Request& request) {
  ucs_status_t status = UCS_OK;
  wait_until([&] {
    return request.handle == nullptr || (status = ucp_request_check_status(request.handle)) != UCS_INPROGRESS;
  });
  if (request.handle != nullptr) ucp_request_free(std::exchange(request.handle, nullptr));
  require(status, request.call);
}

void Link::flush() {
  if (endpoint_ == nullptr) return;
  Request request = started("ucp_ep_flush_nbx", ucp_ep_flush_nbx(endpoint_, &kNoParameters));
  finish(request);
}

Message Link::await_any() {
  std::optional<Message> message;
  std::uint64_t polls = 0;
  awaiting_peer_ = true;
  wait_until([&] {
    // A system call at every poll would slow a target that serves puts and gets.
    if (!resting_ && polls++ % kPollsBetweenChecks != 0) return false;
    // Such a target sees no completions, so it is the client that keeps the time.
    if (!is_client_) watchdog_.beat();
    message = control_.try_receive();
    return message.has_value();
  });
  awaiting_peer_ = false;
  return std::move(message).value_or(Message{});
}

Message Link::await(Kind kind) {
  Message message = await_any();
  if (message.kind != kind) throw std::runtime_error("the peer is out of step");
  return message;
}

void Link::progress(bool may_sleep) {
  if (watchdog_.peer_hung_up() && !awaiting_peer_) control_.throw_last_words();
  if (ucp_worker_progress(worker_.get()) != 0) {
    idle_polls_ = 0;
    resting_ = false;
  } else if (connection_.sleep && may_sleep) {
    sleep_on_worker();
  } else if (++idle_polls_ % kPollsBetweenChecks == 0 || resting_) {
    rest();
  }
  if (connection_.peer_failure_mode) require(endpoint_status_, "the endpoint");
}

// The peer, or the kernel's half of a transport, may need this very CPU.
void Link::rest() {
  static const Clock::duration spin = std::thread::hardware_concurrency() > 1 ? 200us : 0us;
  const Clock::time_point now = Clock::now();
  if (idle_polls_ == kPollsBetweenChecks) idle_since_ = now;
  resting_ = now - idle_since_ >= spin;
  if (now - idle_since_ > 50ms) {
    std::this_thread::sleep_for(50us);
  } else if (resting_) {
    sched_yield();
  }
}

// It has no timer to hide a lost wake-up behind: that ends in the watchdog's time-out.
void Link::sleep_on_worker() {
  const ucs_status_t armed = ucp_worker_arm(worker_.get());
  if (armed == UCS_ERR_BUSY) {
    if (++idle_polls_ % kPollsBetweenChecks == 0) sched_yield();
    return;
  }
  require(armed, "ucp_worker_arm");
  int worker_fd = -1;
  require(ucp_worker_get_efd(worker_.get(), &worker_fd), "ucp_worker_get_efd");
  const short peer_events = awaiting_peer_ ? POLLIN : POLLRDHUP;
  std::array<pollfd, 2> watched = {{{worker_fd, POLLIN, 0}, {control_.fd(), peer_events, 0}}};
  while (poll(watched.data(), watched.size(), 500) == 0) {
    if (awaiting_peer_ && !is_client_) watchdog_.beat();
  }
  resting_ = true;
}

}  // namespace skua::perftest
