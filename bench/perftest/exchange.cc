#include "perftest/exchange.h"

#include <algorithm>

namespace skua::perftest {
namespace {

constexpr std::byte kOutgoingGuard{0xa5};
constexpr std::byte kIncomingGuard{0x5a};

// Checked messages cannot share a buffer, so large ones get a smaller window.
std::uint64_t window_of(const Case& setup) {
  constexpr std::uint64_t kCheckedBytes = 32 << 20;
  if (setup.test->ping_pong) return 1;
  if (!setup.verify) return setup.window;
  const std::uint64_t least = setup.size > 16 * kCheckedBytes ? 1 : 2;
  return std::min(setup.window, std::max(least, kCheckedBytes / (setup.size + setup.offset + 1)));
}

// Each side of a ping-pong sends every other number, so this alternates for each of them.
std::uint64_t marker_slot(std::uint64_t number) { return number / 2 % 2; }
std::byte marker(std::uint64_t slot) { return static_cast<std::byte>(1 + slot); }

}  // namespace

Exchange::Exchange(Link& link, const Case& setup, const Placement& placement)
    : link_(link),
      setup_(setup),
      operation_(setup.test->operation),
      window_(window_of(setup)),
      registration_(nullptr, Unmap{link.context()}) {
  link.expect_stream(!setup.test->ping_pong);
  const std::uint64_t slots = setup.verify ? window_.size() : 1;
  if (link.is_client() || setup.test->ping_pong) {
    outgoing_.emplace(setup, polls_last_byte() ? 2 : slots, placement.send, placement.device, kOutgoingGuard);
    if (polls_last_byte()) {
      for (const std::uint64_t slot : {0, 1}) outgoing_->set_last_byte(slot, marker(slot));
    }
  }
  if (!link.is_client() || setup.test->ping_pong) {
    incoming_.emplace(setup, slots, placement.receive, placement.device, kIncomingGuard);
  }
  if (one_sided() && incoming_) expose_memory();
  if (one_sided() && outgoing_) import_key();
}

// As in ucx_perftest. The last byte says nothing of the others, so --verify flushes and tells the peer.
bool Exchange::polls_last_byte() const {
  return setup_.test->ping_pong && operation_ == Operation::put && !setup_.verify && setup_.size != 0;
}

void Exchange::expose_memory() {
  ucp_mem_map_params_t params{};
  params.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
  params.address = incoming_->buffer().data();
  params.length = incoming_->buffer().size();
  ucp_mem_h handle = nullptr;
  require(ucp_mem_map(link_.context(), &params, &handle), "ucp_mem_map");
  registration_.reset(handle);

  void* packed = nullptr;
  std::size_t length = 0;
  require(ucp_rkey_pack(link_.context(), handle, &packed, &length), "ucp_rkey_pack");
  const std::string key(static_cast<const char*>(packed), length);
  ucp_rkey_buffer_release(packed);
  link_.tell({Kind::key, {reinterpret_cast<std::uintptr_t>(params.address)}, key});
}

void Exchange::import_key() {
  const Message message = link_.await(Kind::key);
  remote_base_ = message.word(0);
  ucp_rkey_h key = nullptr;
  require(ucp_ep_rkey_unpack(link_.endpoint(), message.bytes.data(), &key), "ucp_ep_rkey_unpack");
  remote_key_.reset(key);
}

void Exchange::run(std::uint64_t iterations, Meter& meter) {
  if (link_.is_client()) {
    link_.await();
  } else {
    link_.tell();
  }
  meter.start();
  if (setup_.test->ping_pong) {
    ping_pong(iterations, meter);
  } else if (one_sided() && setup_.verify) {
    stream_in_checked_batches(iterations, meter);
  } else if (link_.is_client() || !one_sided()) {
    stream(iterations, meter);
  }
  link_.flush();
  link_.tell();
  link_.await();
}

void Exchange::finish() {
  if (outgoing_) outgoing_->check_guards();
  if (incoming_) incoming_->check_guards();
  remote_key_.reset();
  link_.tell();
  link_.await();
}

void Exchange::start(Pending& pending, std::uint64_t number) {
  pending.number = number;
  if (!outgoing_) {
    pending.request = link_.receive(operation_, (*incoming_)[number], number);
    return;
  }
  const std::span<std::byte> local = (*outgoing_)[number];
  const std::uint64_t remote = remote_base_ + outgoing_->position(number);
  if (operation_ == Operation::get) {
    pending.request = link_.get(local, remote, remote_key_.get());
    return;
  }
  outgoing_->write_message(number);
  pending.request = operation_ == Operation::put ? link_.put(local, remote, remote_key_.get())
                                                 : link_.send(operation_, local, pending.number);
}

void Exchange::complete(Pending& pending) {
  link_.finish(pending.request);
  if (!outgoing_) incoming_->check_message(pending.number);
  if (operation_ == Operation::get) outgoing_->check_message(pending.number);
}

void Exchange::stream(std::uint64_t iterations, Meter& meter) {
  const std::uint64_t end = next_number_ + iterations;
  std::uint64_t untimed = 0;
  for (std::uint64_t oldest = next_number_; oldest < end; ++oldest) {
    for (; next_number_ < std::min(end, oldest + window_.size()); ++next_number_) {
      start(window_[next_number_ % window_.size()], next_number_);
    }
    complete(window_[oldest % window_.size()]);
    // Completions come in bursts, so only a whole window has a meaningful time.
    if (++untimed == window_.size() || oldest + 1 == end) meter.count(std::exchange(untimed, 0));
  }
}

// A target cannot see a put or a get, so the control connection says whose turn it is.
void Exchange::stream_in_checked_batches(std::uint64_t iterations, Meter& meter) {
  for (std::uint64_t left = iterations; left != 0;) {
    const std::uint64_t batch = std::min<std::uint64_t>(left, window_.size());
    left -= batch;
    if (link_.is_client()) {
      link_.await();
      stream(batch, meter);
      if (operation_ == Operation::put) link_.flush();
      link_.tell();
      continue;
    }
    const std::uint64_t first = std::exchange(next_number_, next_number_ + batch);
    if (operation_ == Operation::get) {
      for (std::uint64_t number = first; number < next_number_; ++number) incoming_->write_message(number);
    }
    link_.tell();
    link_.await();
    if (operation_ == Operation::put) {
      for (std::uint64_t number = first; number < next_number_; ++number) incoming_->check_message(number);
    }
  }
}

void Exchange::ping_pong(std::uint64_t iterations, Meter& meter) {
  Pending& sending = window_.front();
  for (std::uint64_t i = 0; i < iterations; ++i, next_number_ += 2) {
    if (link_.is_client()) {
      send_hop(sending, next_number_);
      receive_hop(next_number_ + 1);
    } else {
      receive_hop(next_number_);
      send_hop(sending, next_number_ + 1);
    }
    meter.count();
  }
  link_.finish(sending.request);
}

void Exchange::send_hop(Pending& pending, std::uint64_t number) {
  link_.finish(pending.request);
  if (polls_last_byte()) {
    const std::uint64_t remote = remote_base_ + incoming_->position(0);
    pending.request = link_.put((*outgoing_)[marker_slot(number)], remote, remote_key_.get());
    return;
  }
  start(pending, number);
  if (operation_ == Operation::put) {
    link_.finish(pending.request);
    link_.flush();
    link_.tell();
  }
}

void Exchange::receive_hop(std::uint64_t number) {
  if (polls_last_byte()) {
    link_.wait_until([&] { return incoming_->last_byte(0) == marker(marker_slot(number)); }, false);
  } else if (operation_ == Operation::put) {
    link_.await();
  } else {
    Request request = link_.receive(operation_, (*incoming_)[number], number);
    link_.finish(request);
  }
  incoming_->check_message(number);
}

}  // namespace skua::perftest
