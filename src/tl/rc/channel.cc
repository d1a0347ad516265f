#include "tl/rc/channel.h"

#include <cstring>

#include "tl/rc/interface.h"

namespace skua::rc {
namespace {

using Local = Operation::Local;
using Remote = Operation::Remote;

constexpr int kMaxBuffers = 64;  // of one channel, so that a stalled peer leaves the others theirs
constexpr int kMaxRequestedReads = 64;

ibv_sge piece_of(transfer::WireAddress local, std::size_t length) {
  return {local.address, static_cast<std::uint32_t>(length), local.key};
}

void use_sink(Operation& operation, std::uint32_t length) {
  operation.head.local = Local::sink;
  operation.own_piece.length = length;
}

}  // namespace

void Channel::fail(const Error& error) {
  failed_ = true;
  if (is_responder()) return connection_->fail(error);
  endpoint_->fail(error);
}

void Channel::close(ucs_status_t status) {
  if (connection_ == nullptr) return;
  leave(status);
  interface_.engine().abandon(*this, status);
}

bool Channel::finish_closing() {
  if (is_copying()) return false;
  interface_.engine().abandon(*this, UCS_ERR_CANCELED);
  return true;
}

void Channel::leave(ucs_status_t status) {
  failed_ = true;
  if (listed_for_fence_) interface_.forget_fence(*this);
  std::vector<uct_completion_t*> completions = connection_->remove(*this);
  connection_ = nullptr;
  for (const Continuation& then : std::exchange(awaiting_replies_, {})) {
    if (then.buffer != nullptr) give_back(*then.buffer);
    completions.push_back(then.completion);
  }
  for (uct_completion_t* completion : completions) ucx::complete(completion, status);
}

bool Channel::has_room() {
  return !failed_ && connection_->has_room() && requested_reads_ < kMaxRequestedReads &&
         (!fence_due_ || settle_fence());
}

bool Channel::can_send() { return has_room() && connection_->has_credit(); }

SendBuffer* Channel::take_buffer() {
  if (buffers_ == kMaxBuffers) return nullptr;
  SendBuffer* buffer = connection_->take_buffer(false);
  if (buffer != nullptr) ++buffers_;
  return buffer;
}

void Channel::give_back(SendBuffer& buffer) {
  interface_.send_buffers().give_back(buffer);
  --buffers_;
}

Operation& Channel::start(Kind kind) {
  const std::uint8_t flags = std::exchange(fence_next_, false) ? Operation::kFenced : 0;
  return interface_.operations().take(this, {.kind = kind, .flags = flags});
}

Operation& Channel::start_access(Kind kind, RemoteAddress remote) {
  awaits_answer = false;
  if (!is_responder() && !std::exchange(listed_for_fence_, true)) interface_.await_fence(*this);
  Operation& operation = start(kind);
  operation.remote = remote;
  return operation;
}

void Channel::send_short(std::uint32_t what, std::span<const std::byte> bytes) {
  Operation& message = start(Kind::send);
  message.head.label = what;
  message.carry(bytes);
  connection_->post(message);
}

void Channel::send_pieces(std::uint32_t what, std::span<const ibv_sge> pieces, bool borrowed,
                          const Continuation& then) {
  Operation& message = start(Kind::send);
  message.head.label = what;
  message.gather(pieces, borrowed);
  message.signal(then);
  connection_->post(message);
}

void Channel::write_short(std::span<const std::byte> bytes, RemoteAddress remote, bool flush) {
  Operation& write = start_access(Kind::write, remote);
  write.carry(bytes);
  finish_write(write, flush, nullptr);
}

void Channel::write_from(RemoteAddress remote, bool flush, const Continuation& then) {
  Operation& write = start_access(Kind::write, remote);
  write.gather({&then.local, 1}, then.buffer == nullptr);
  finish_write(write, flush, &then);
}

// A PCIe read does not pass strictly ordered writes on its path, and a responder executes requests in order.
void Channel::finish_write(Operation& write, bool flush, const Continuation* then) {
  if (!flush) {
    unordered_writes_ |= connection_->peer_is_relaxed();
    if (then != nullptr) write.signal(*then);
    return connection_->post(write);
  }
  Operation& read = start(Kind::read);
  read.remote = {write.remote.address + write.length() - 1, write.remote.key};
  use_sink(read, 1);
  read.signal(then != nullptr ? *then : Continuation{});
  connection_->enqueue(write);
  connection_->post(read);
}

// A read alone may pass relaxed writes, but a strictly ordered write does not. Neither is of the memory that
// was written, whose key may be gone by now.
void Channel::push_writes(const Continuation& then) {
  unordered_writes_ = false;
  Operation& write = start(Kind::write);
  write.head.remote = Remote::sink;
  use_sink(write, 1);
  connection_->enqueue(write);
  Operation& read = start(Kind::read);
  read.head.remote = Remote::source;
  use_sink(read, 1);
  read.signal(then);
  connection_->post(read);
}

void Channel::read_into(RemoteAddress remote, const Continuation& then) {
  Operation& read = start_access(Kind::read, remote);
  read.gather({&then.local, 1}, then.buffer == nullptr);
  read.signal(then);
  if (then.needs_landing) ++landings_;
  connection_->post(read);
}

// Our NIC reads the last byte back, to write it to the peer's sink. That does what a loop-back read would,
// without a queue pair for it and without remote rights on the buffer.
void Channel::land(const Continuation& read) {
  --landings_;
  const ibv_sge last{read.local.addr + read.local.length - 1, 1, read.local.lkey};
  Operation& write = interface_.operations().take(this, {.kind = Kind::write, .remote = Remote::sink});
  write.gather({&last, 1}, true);
  write.signal({.completion = read.completion, .local = last});
  connection_->post(write);
}

void Channel::probe(uct_completion_t* completion) {
  // One that nobody waits for must not keep a flush waiting.
  Operation& probe =
      interface_.operations().take(completion != nullptr ? this : nullptr, {.kind = Kind::probe});
  probe.signal({.completion = completion});
  connection_->post(probe);
}

ucs_status_t Channel::flush(uct_completion_t* completion) {
  if (connection_ == nullptr) return UCS_OK;
  if (landings_ != 0 || awaits_reads()) return UCS_ERR_NO_RESOURCE;
  if (!unordered_writes_ && !connection_->has_operations_of(*this)) return UCS_OK;
  if (failed_) return UCS_ERR_NO_RESOURCE;
  if (!unordered_writes_ && connection_->mark(*this, completion)) return UCS_INPROGRESS;
  if (!connection_->has_room()) return UCS_ERR_NO_RESOURCE;
  unordered_writes_ ? push_writes({.completion = completion}) : probe(completion);
  return UCS_INPROGRESS;
}

// A fence cannot wait for room, so the next operation does its work.
void Channel::fence() {
  if (connection_ == nullptr) return;
  if (!unordered_writes_ && !awaits_reads() && !connection_->has_operations_of(*this)) return;
  connection_->reclaim_quota();
  fence_due_ = true;
}

bool Channel::settle_fence() {
  if (unordered_writes_) push_writes({});
  if (awaits_reads() || !connection_->has_room()) return false;
  fence_due_ = false;
  fence_next_ = true;
  return true;
}

void Channel::finish(const Continuation& then) {
  if (then.awaits_reply) {
    awaiting_replies_.push_back(then);
    return finish_requested_reads();
  }
  if (then.status == UCS_OK) {
    if (then.needs_landing) return land(then);
    if (then.ticket != nullptr) interface_.engine().moved(*then.ticket);
    if (then.unpack != nullptr) then.unpack(then.unpack_argument, then.buffer->data, then.local.length);
  }
  if (then.buffer != nullptr) give_back(*then.buffer);
  ucx::complete(then.completion, then.status);
}

// The request is the length, the source's address and key, and the destination's. Address 0 stands for the
// connection's own source or sink.
Result<> Channel::request_instead(Operation& read) {
  RemoteAddress window;
  if (read.head.local == Local::pieces) {
    Device& device = interface_.device();
    const auto keys = device.regions().translate_local(read.pieces[0].lkey, device, IBV_ACCESS_REMOTE_WRITE);
    SKUA_TRY(keys);
    window = {read.pieces[0].addr, keys->remote};
  }
  const RemoteAddress from = read.head.remote == Remote::address ? read.remote : RemoteAddress{};
  const std::size_t length = read.length();
  read.head = {.label = label(Label::Kind::read_request).bits(), .flags = read.head.flags};
  read.own_piece.length = 0;
  read.carry({length, from.address, from.key, window.address, window.key});
  read.then.awaits_reply = true;
  ++requested_reads_;
  has_partner_ = true;
  return {};
}

void Channel::serve_read(std::span<const std::byte> request) {
  const auto word = [&](std::size_t index) { return word_at(request, index); };
  OperationPool& operations = interface_.operations();
  Label::Kind outcome = Label::Kind::read_done;
  if (word(1) != 0) {
    Device& device = interface_.device();
    const auto keys = device.regions().translate_remote(word(2), device);
    if (keys && keys->admits(word(1), word(0), IBV_ACCESS_REMOTE_READ) &&
        word(0) <= interface_.max_transfer() && (word(3) != 0 || word(0) == 1)) {
      Operation& write = operations.take(
          this, {.kind = Kind::write, .remote = word(3) != 0 ? Remote::address : Remote::sink});
      const ibv_sge from{word(1), static_cast<std::uint32_t>(word(0)), keys->local};
      write.gather({&from, 1}, true);
      write.remote = {word(3), static_cast<std::uint32_t>(word(4))};
      connection_->post_reply(write);
    } else {
      outcome = Label::Kind::read_refused;
    }
  }
  Operation& reply = operations.take(this, {.label = label(outcome).bits()});
  reply.signal();
  connection_->post_reply(reply);
}

void Channel::take_read_reply(bool refused) {
  if (refused) return connection_->refuse(*this, nullptr, stale_key());
  if (failed_ || early_replies_ == requested_reads_) return;
  ++early_replies_;
  finish_requested_reads();
}

// One at a time: a request and its reply each bring one call.
void Channel::finish_requested_reads() {
  if (early_replies_ == 0 || awaiting_replies_.empty()) return;
  Continuation then = awaiting_replies_.front();
  awaiting_replies_.pop_front();
  --early_replies_;
  --requested_reads_;
  then.awaits_reply = false;
  connection_->transmit();
  finish(then);
}

std::optional<ChunkKeys::Chunk> Channel::chunk_at(md::RemoteKey buffer, std::uint64_t address) {
  const auto known = chunk_keys_.find(buffer, address);
  if (known || chunk_keys_.is_asking() || !can_send()) return known;
  Operation& request = start(Kind::send);
  request.head.label = label(Label::Kind::chunk_request).bits();
  chunk_keys_.ask(buffer, address, request);
  request.signal();
  has_partner_ = true;
  connection_->post(request);
  return std::nullopt;
}

void Channel::serve_chunks(std::span<const std::byte> request) {
  Operation& reply = interface_.operations().take(this, {.label = label(Label::Kind::chunk_reply).bits()});
  list_chunks(interface_.registry(), request, reply);
  reply.signal();
  connection_->post_reply(reply);
}

bool Channel::send(std::span<const std::byte> bytes) {
  if (!can_send()) return false;
  const std::uint32_t what = label(Label::Kind::engine).bits();
  if (bytes.size() <= kMaxShort) {
    send_short(what, bytes);
  } else {
    SendBuffer* buffer = take_buffer();
    if (buffer == nullptr) return false;
    std::memcpy(buffer->data, bytes.data(), bytes.size());
    const ibv_sge piece = buffer->piece(bytes.size());
    send_pieces(what, {&piece, 1}, false, {.buffer = buffer});
  }
  return has_partner_ = true;
}

bool Channel::read(transfer::WireAddress local, transfer::WireAddress remote, std::size_t length,
                   transfer::Fragment& ticket) {
  if (!has_room()) return false;
  read_into({remote.address, remote.key}, {.ticket = &ticket, .local = piece_of(local, length)});
  return true;
}

bool Channel::write(transfer::WireAddress local, transfer::WireAddress remote, std::size_t length, bool flush,
                    transfer::Fragment& ticket) {
  if (!has_room()) return false;
  const Continuation then{.ticket = &ticket, .local = piece_of(local, length)};
  // A responder's reply follows its write, and the completion of a receive is strictly ordered.
  if (flush || !connection_->peer_is_relaxed() || is_responder()) {
    write_from({remote.address, remote.key}, flush, then);
    return true;
  }
  // A fence that came while this waited in the engine has passed the channel by.
  Operation& write = start_access(Kind::write, {remote.address, remote.key});
  write.gather({&then.local, 1}, true);
  connection_->enqueue(write);
  push_writes(then);
  return true;
}

void Channel::take_error_notice(const Error& error) {
  interface_.fail_endpoints_to(connection_->peer_worker(), error);
}

}  // namespace skua::rc
