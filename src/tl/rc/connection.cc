#include "tl/rc/connection.h"

#include <cstring>

#include "base/log.h"
#include "md/gpu/vendors.h"
#include "tl/rc/interface.h"

namespace skua::rc {
namespace {

using transfer::WireAddress;

constexpr int kMaxBuffers = 64;  // of one connection, so that a stalled peer leaves the others theirs

ibv_send_wr remote_access(ibv_wr_opcode opcode, ibv_sge* local, WireAddress remote) {
  ibv_send_wr request{};
  request.opcode = opcode;
  request.sg_list = local;
  request.num_sge = local != nullptr ? 1 : 0;
  request.wr.rdma = {remote.address, remote.key};
  return request;
}

ibv_send_wr message(std::uint32_t what, std::span<ibv_sge> pieces) {
  // To some devices a piece of no bytes is one of 2 GiB.
  if (!pieces.empty() && pieces.front().length == 0) pieces = pieces.subspan(1);
  ibv_send_wr request{};
  request.opcode = IBV_WR_SEND_WITH_IMM;
  request.imm_data = label::to_wire(what);
  request.sg_list = pieces.data();
  request.num_sge = static_cast<int>(pieces.size());
  return request;
}

ibv_sge piece_of(WireAddress local, std::size_t length) {
  return {local.address, static_cast<std::uint32_t>(length), local.key};
}

WireAddress last_byte(WireAddress start, std::size_t length) {
  return {start.address + length - 1, start.key};
}

ucs_status_t status_of(ibv_wc_status status) {
  switch (status) {
    case IBV_WC_RETRY_EXC_ERR:
    case IBV_WC_RNR_RETRY_EXC_ERR:
      return UCS_ERR_ENDPOINT_TIMEOUT;
    case IBV_WC_REM_ACCESS_ERR:
    case IBV_WC_REM_INV_REQ_ERR:
      return UCS_ERR_CONNECTION_RESET;
    default:
      return UCS_ERR_IO_ERROR;
  }
}

}  // namespace

void Connection::attach(Queues& queues, QueuePair pair) {
  queues_ = &queues;
  qp_ = std::move(pair.qp);
  number_ = pair.terms.qp;
  max_inline_ = pair.max_inline;
  grant_size_ = pair.terms.credits / 2;
}

void Connection::open(const Terms& peer) {
  if (state_ != State::connecting) return;
  peer_ = peer;
  credits_ = peer.credits;
  state_ = State::open;
}

void Connection::fail(const Error& error) {
  if (std::exchange(state_, State::ended) == State::ended) return;
  if (error.status != UCS_ERR_CANCELED) fault_ = error.status;
  const Error named = interface_.port().between(peer_port_, error);
  is_outgoing() ? endpoint_->fail(named) : interface_.retire(*this, named);
}

void Connection::fail_to_post(int error) { fail(verbs_failure("ibv_post_send", error)); }

void Connection::fail_with(const ibv_wc& completion) {
  if (state_ == State::ended) return;
  const Error error =
      skua::fail(status_of(completion.status), "{} (completion status {}, vendor code {:#x}){}",
                 ibv_wc_status_str(completion.status), static_cast<int>(completion.status),
                 completion.vendor_err, advice_on(completion.status));
  // Users take a reset for a peer that has left, which is not worth a message. This is.
  if (error.status == UCS_ERR_CONNECTION_RESET) log::report(interface_.port().between(peer_port_, error));
  fail(error);
}

std::string Connection::advice_on(ibv_wc_status status) const {
  if (status == IBV_WC_RETRY_EXC_ERR) {
    return ": the peer has gone, or the network does not carry packets between these two addresses";
  }
  if (status == IBV_WC_REM_ACCESS_ERR || status == IBV_WC_REM_OP_ERR) {
    return ": the key is stale, does not cover the range or the operation, or the peer's NIC cannot reach "
           "its "
           "GPU (run `skua_info --probe` there)";
  }
  if (status != IBV_WC_LOC_PROT_ERR || operations_.empty()) return {};
  const auto allocation = md::classify(reinterpret_cast<const void*>(operations_.front().local.addr));
  if (!allocation) return {};
  const md::Reason reason = md::explain_path_fault(*allocation, interface_.port().device().answers());
  return fmt::format(": {} [{}] Fix: {}", reason.text, reason.code, reason.fix);
}

void Connection::close(ucs_status_t status) {
  state_ = State::ended;
  if (queues_ == nullptr) return;
  if (qp_ != nullptr) {
    interface_.disconnect(*this, std::move(qp_), fault_);
    reserve(room_ - kSendDepth);
  }
  while (!operations_.empty()) finish(operations_.pop(), status);
  interface_.engine().abandon(*this, status);
}

SendBuffer* Connection::take_buffer() {
  if (buffers_ == kMaxBuffers) return nullptr;
  SendBuffer* buffer = queues_->take_buffer();
  if (buffer == nullptr) [[unlikely]] {
    const auto grown = queues_->grow();
    if (!grown) fail(grown.error());
    if (!grown || *grown == nullptr) return nullptr;
    buffer = *grown;
  }
  ++buffers_;
  return buffer;
}

void Connection::expect(const Operation& then, int requests) {
  Operation& operation = interface_.operations().take();
  operation = then;
  operation.requests = requests + std::exchange(unsignalled_, 0);
  operations_.push(operation);
}

void Connection::submit(ibv_send_wr& first, unsigned flags, int count) {
  first.send_flags = flags | std::exchange(fence_flag_, 0);
  reserve(count);
  ring_doorbell(first);
}

void Connection::post_quietly(ibv_send_wr& request, unsigned flags) {
  if (unsignalled_ == kMostUnsignalled || queues_->room <= queues_->scarce)
    return post_signalled(request, flags, {});
  ++unsignalled_;
  submit(request, flags, 1);
}

void Connection::post_signalled(ibv_send_wr& request, unsigned flags, const Operation& then) {
  expect(then, 1);
  submit(request, flags | IBV_SEND_SIGNALED, 1);
}

// A PCIe read does not pass earlier writes on its path, and a responder executes requests in order.
void Connection::post_with_read_behind(ibv_send_wr& write, unsigned flags, WireAddress remote,
                                       const Operation& then) {
  ibv_sge sink = queues_->sink(1);
  ibv_send_wr read = remote_access(IBV_WR_RDMA_READ, &sink, remote);
  read.send_flags = IBV_SEND_SIGNALED;
  write.next = &read;
  expect(then, 2);
  submit(write, flags, 2);
}

void Connection::send_registered(std::uint32_t what, std::span<ibv_sge> pieces, const Operation& then) {
  --credits_;
  ibv_send_wr request = message(what, pieces);
  post_signalled(request, 0, then);
}

void Connection::send_inline(std::uint32_t what, ibv_sge piece) {
  --credits_;
  ibv_send_wr request = message(what, {&piece, 1});
  post_quietly(request, IBV_SEND_INLINE);
}

void Connection::note_remote_access() {
  forget_answer();
  if (is_outgoing() && !std::exchange(listed_for_fence_, true)) interface_.await_fence(*this);
}

void Connection::write_inline(ibv_sge local, WireAddress remote, bool flush) {
  note_remote_access();
  ibv_send_wr request = remote_access(IBV_WR_RDMA_WRITE, &local, remote);
  if (flush) return post_with_read_behind(request, IBV_SEND_INLINE, last_byte(remote, local.length), {});
  unordered_writes_ = peer_.relaxed_ordering;
  post_quietly(request, IBV_SEND_INLINE);
}

void Connection::write_registered(WireAddress remote, bool flush, const Operation& then) {
  note_remote_access();
  ibv_sge local = then.local;
  ibv_send_wr request = remote_access(IBV_WR_RDMA_WRITE, &local, remote);
  if (flush) return post_with_read_behind(request, 0, last_byte(remote, local.length), then);
  unordered_writes_ = peer_.relaxed_ordering;
  post_signalled(request, 0, then);
}

void Connection::read_registered(WireAddress remote, const Operation& then) {
  note_remote_access();
  if (then.needs_landing) {
    ++landings_;
    reserve(1);
  }
  ibv_sge local = then.local;
  ibv_send_wr request = remote_access(IBV_WR_RDMA_READ, &local, remote);
  post_signalled(request, 0, then);
}

// Our NIC reads the last byte back, to write it to the peer's sink. That does what a loop-back read would,
// without a queue pair for it and without remote rights on the buffer.
void Connection::land(const Operation& read) {
  --landings_;
  reserve(-1);
  ibv_sge last{read.local.addr + read.local.length - 1, 1, read.local.lkey};
  ibv_send_wr request = remote_access(IBV_WR_RDMA_WRITE, &last, {peer_.sink_address, peer_.sink_key});
  post_signalled(request, 0, {.completion = read.completion, .local = last});
}

void Connection::probe(uct_completion_t* completion) {
  ibv_send_wr request = remote_access(IBV_WR_RDMA_WRITE, nullptr, {peer_.sink_address, peer_.sink_key});
  post_signalled(request, 0, {.completion = completion});
}

// Not of the memory that was written, whose key may be gone by now.
void Connection::read_behind_writes(uct_completion_t* completion) {
  unordered_writes_ = false;
  ibv_sge sink = queues_->sink(1);
  ibv_send_wr request = remote_access(IBV_WR_RDMA_READ, &sink, {peer_.source_address, peer_.source_key});
  post_signalled(request, 0, {.completion = completion});
}

ucs_status_t Connection::flush(uct_completion_t* completion) {
  if (room_ == kSendDepth && !unordered_writes_) return UCS_OK;
  if (landings_ != 0 || state_ == State::ended) return UCS_ERR_NO_RESOURCE;
  if (unordered_writes_ || unsignalled_ != 0) {
    if (!has_room(1)) return UCS_ERR_NO_RESOURCE;
    unordered_writes_ ? read_behind_writes(completion) : probe(completion);
  } else if (completion != nullptr) {
    expect({.completion = completion}, 0);
  }
  return UCS_INPROGRESS;
}

// A fence cannot wait for room, so the next operation does its work.
void Connection::fence() {
  if (state_ == State::open && (unordered_writes_ || room_ != kSendDepth)) state_ = State::fence_due;
}

bool Connection::settle_fence() {
  if (state_ != State::fence_due || room_ < 1 || queues_->room < 1) return false;
  state_ = State::open;
  if (unordered_writes_) read_behind_writes(nullptr);
  fence_flag_ = IBV_SEND_FENCE;
  return state_ == State::open;
}

bool Connection::grant() {
  for (; taken_ >= grant_size_ && state_ != State::ended; taken_ -= grant_size_) {
    if (!has_room(1)) return false;
    ibv_send_wr request = message(label::kGrant, {});
    post_quietly(request, 0);
  }
  return true;
}

void Connection::take_grant() {
  credits_ += peer_.credits / 2;
  if (credits_when_asked_) *credits_when_asked_ += peer_.credits / 2;
}

void Connection::complete_next() {
  if (state_ == State::ended || operations_.empty()) return;
  do {
    Operation& operation = operations_.pop();
    reserve(-operation.requests);
    finish(operation, UCS_OK);
  } while (!operations_.empty() && operations_.front().requests == 0);
}

// The user's callback comes last, since it may post or close.
void Connection::finish(Operation& operation, ucs_status_t status) {
  const Operation done = operation;
  interface_.operations().give_back(operation);
  if (status == UCS_OK) {
    if (done.needs_landing) return land(done);
    if (done.ticket != nullptr) interface_.engine().moved(*done.ticket);
    if (done.unpack != nullptr) done.unpack(done.unpack_argument, done.buffer->data, done.local.length);
  }
  if (done.buffer != nullptr) give_back(*done.buffer);
  ucx::complete(done.completion, status);
}

void Connection::tick(bool roll_call) {
  if (credits_when_asked_ != credits_) forget_answer();
  // What is under way ends by itself, in success or when its retries run out.
  if (!operations_.empty()) return;
  const bool waiting =
      credits_ == 0 || has_fragments() || credits_when_asked_ || (roll_call && !is_outgoing());
  if (waiting && has_room(1)) probe(nullptr);
}

bool Connection::send(std::span<const std::byte> bytes) {
  if (!can_send()) return false;
  if (bytes.size() <= max_inline_) {
    ibv_sge piece{reinterpret_cast<std::uintptr_t>(bytes.data()), static_cast<std::uint32_t>(bytes.size()),
                  0};
    send_inline(label::kStaging, piece);
    return true;
  }
  SendBuffer* buffer = take_buffer();
  if (buffer == nullptr) return false;
  std::memcpy(buffer->data, bytes.data(), bytes.size());
  ibv_sge piece = buffer->piece(bytes.size());
  send_registered(label::kStaging, {&piece, 1}, {.buffer = buffer});
  return true;
}

bool Connection::read(WireAddress local, WireAddress remote, std::size_t length, transfer::Fragment& ticket) {
  if (!has_room(1)) return false;
  read_registered(remote, {.ticket = &ticket, .local = piece_of(local, length)});
  return true;
}

bool Connection::write(WireAddress local, WireAddress remote, std::size_t length, bool flush,
                       transfer::Fragment& ticket) {
  if (!has_room(2)) return false;
  Operation then{.ticket = &ticket, .local = piece_of(local, length)};
  if (flush || !peer_.relaxed_ordering || !is_outgoing()) {
    write_registered(remote, flush, then);
    return true;
  }
  // A fence that came while this waited in the engine has passed the connection by.
  ibv_send_wr request = remote_access(IBV_WR_RDMA_WRITE, &then.local, remote);
  post_with_read_behind(request, 0, {peer_.source_address, peer_.source_key}, then);
  return true;
}

void Connection::take_error_notice(const Error& error) { interface_.fail_endpoints_to(peer_worker_, error); }

}  // namespace skua::rc
