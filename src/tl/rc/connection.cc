// A connection's channels and messages. send_queue.cc posts its operations, and recovery.cc replaces its
// queue pair.
#include "tl/rc/connection.h"

#include "base/log.h"
#include "tl/rc/interface.h"

namespace skua::rc {
namespace {

using Kind = Operation::Kind;

constexpr std::size_t kMaxResponders = 65536;

}  // namespace

Error stale_key() {
  return fail(
      UCS_ERR_CONNECTION_RESET,
      "the key is stale, does not cover the range or the operation, or the peer's NIC cannot reach its GPU "
      "(run `skua_info --probe` there)");
}

Connection::Connection(Interface& interface, std::uint64_t id) : interface_(interface), id_(id) {
  short_message_.wr_id = QueuePair::kSendBit;
  short_message_.opcode = IBV_WR_SEND_WITH_IMM;
  short_message_.send_flags = IBV_SEND_INLINE;
  short_message_.num_sge = 1;
}

// Queue pairs are left only when the interface closes, and their queues with it.
Connection::~Connection() {
  reclaim_quota();
  state_ = State::ended;
  queue_pairs_.clear();
  current_ = nullptr;
  while (!endpoints_.empty()) endpoints_.begin()->second->close(UCS_ERR_CANCELED);
  while (!responders_.empty()) close_responder(responders_.begin()->first, true);
  for (OperationList* list : {&in_doubt_, &sent_, &control_, &replies_, &unsent_}) discard(*list);
}

void Connection::add(Channel& endpoint) {
  do {
    last_channel_ = (last_channel_ + 1) & Label::kChannelMask;
  } while (!endpoints_.emplace(last_channel_, &endpoint).second);
  endpoint.join(*this, last_channel_);
}

std::vector<uct_completion_t*> Connection::remove(Channel& channel) {
  // A forked child leaves the queue pair to its parent.
  if (interface_.is_inherited()) state_ = State::ended;
  reclaim_quota();
  bool in_use = channel.is_waiting();
  for (const Operation* operation = sent_.first(); operation != nullptr; operation = operation->next)
    in_use |= operation->owner == &channel && operation->has(Operation::kBorrowed);

  std::vector<uct_completion_t*> completions;
  for_each_operation([&](Operation& operation) {
    if (operation.owner != &channel) return;
    // What was copied may still go out, as a last message before a close does.
    const bool is_copy = !operation.has(Operation::kBorrowed) && operation.head.kind != Kind::read;
    if (!channel.is_responder() && (in_use || !is_copy)) operation.head.flags |= Operation::kCancelled;
    operation.owner = nullptr;
    if (!operation.has(Operation::kSignalled)) return;
    if (operation.then.completion != nullptr) completions.push_back(operation.then.completion);
    operation.then = {.buffer = operation.then.buffer};
  });
  if (channel.is_responder()) return completions;

  endpoints_.erase(channel.id());
  interface_.schedule(*this);
  if (state_ == State::ended) return completions;
  if (in_use) {
    if (channel.has_partner()) aborted_.push_back(channel.id());
    repair(Cause::reset, skua::fail(UCS_ERR_CONNECTION_RESET, "an endpoint was closed with work under way"),
           false);
    return completions;
  }
  if (channel.has_partner())
    post(interface_.operations().take(nullptr, {.label = channel.label(Label::Kind::close).bits()}));
  if (endpoints_.empty()) release();
  return completions;
}

void Connection::release() {
  if (peer_has_closed_) return end({UCS_ERR_CANCELED, {}});
  interface_.manager().release(id_);
}

void Connection::close_responder(std::uint32_t id, bool aborted) {
  auto node = responders_.extract(id);
  if (node.empty()) return;
  for_each_operation([&](Operation& operation) {
    if (aborted && operation.owner == node.mapped().get()) operation.head.flags |= Operation::kCancelled;
  });
  interface_.close(std::move(node.mapped()));
}

void Connection::refuse(Channel& channel, Operation* operation, const Error& error) {
  if (operation != nullptr) cancel(*operation, error.status);
  for_each_operation([&](Operation& each) {
    if (each.owner == &channel) cancel(each, error.status);
  });
  if (channel.is_responder()) return fail(error);
  const Error named = way_->failure(error);
  // Users take a reset for a peer that has left, which is not worth a message. This is.
  if (error.status == UCS_ERR_CONNECTION_RESET) log::report(named);
  channel.fail(named);
}

void Connection::fail(const Error& error) {
  if (state_ == State::ended) return;
  interface_.manager().disconnect(id_, error.status);
  end(way_ ? way_->failure(error) : error);
}

// Our other endpoints find out by themselves that a peer has left or died. After any other fault they fail
// too, since a rendezvous of ours may be waiting for the transfer that was lost.
void Connection::end(const Error& error) {
  if (state_ == State::ended) return;
  stop();
  state_ = State::ended;
  interface_.schedule(*this);
  if (error.status == UCS_ERR_CANCELED) return;
  const bool has_left = error.status == UCS_ERR_ENDPOINT_TIMEOUT || error.status == UCS_ERR_CONNECTION_RESET;
  if (endpoints_.empty()) log::report(error, has_left || !way_ ? log::Level::diag : log::Level::warn);
  for (const auto& [id, endpoint] : endpoints_) endpoint->fail(error);
  if (!has_left && way_) interface_.fail_endpoints_to(peer_worker_, error);
}

void Connection::send_control(Label label, std::initializer_list<std::uint64_t> words) {
  Operation& message =
      interface_.operations().take(nullptr, {.label = label.bits(), .flags = Operation::kControl});
  message.carry(words);
  control_.push(message);
}

void Connection::grant(QueuePair& to) {
  to.count_grant();
  if (to.has_stopped()) return;
  send_control({Label::Kind::grant});
  transmit();
}

void Connection::receive(QueuePair& from, Label label, std::span<const std::byte> payload) {
  using enum Label::Kind;
  if (state_ == State::ended) return;
  if ((label.kind >= engine && label.kind <= close) || label.kind == chunk_request ||
      label.kind == chunk_reply) {
    if (from.count_message()) this->grant(from);
    return receive_for_channel(label, payload);
  }
  if (label.kind == abort) return peer_aborted_.push_back(label.channel);
  if (label.kind == Label::Kind::resume) {
    resume_received_ |= &from == current_;
    return take_resume(payload);
  }
  if (label.kind < Label::Kind::grant || label.kind > key_reply) {
    return fail(
        skua::fail(UCS_ERR_INVALID_PARAM, "the peer sent a message of unknown kind {:#x}", label.bits()));
  }
  if (from.has_stopped()) return;
  if (label.kind == Label::Kind::grant) from.credits += from.peer.credits / 2;
  if (label.kind == key_request) serve_key(from, word_at(payload, 0));
  if (label.kind == key_reply) take_key(payload);
  transmit();
}

void Connection::receive_for_channel(Label label, std::span<const std::byte> payload) {
  using enum Label::Kind;
  if (label.kind == close) return close_responder(label.channel, false);
  Channel* channel = nullptr;
  if (label.from_responder) {
    const auto found = endpoints_.find(label.channel);
    if (found == endpoints_.end()) return;
    channel = found->second;
  } else {
    if (responders_.size() > kMaxResponders)
      return fail(skua::fail(UCS_ERR_EXCEEDS_LIMIT, "the peer has more than {} endpoints", kMaxResponders));
    auto& responder = responders_[label.channel];
    if (responder == nullptr) {
      responder = std::make_unique<Channel>(interface_, nullptr);
      responder->join(*this, label.channel);
    }
    channel = responder.get();
  }
  if (label.kind == chunk_request) return channel->serve_chunks(payload);
  if (label.kind == chunk_reply) return channel->take_chunks(payload);
  if (label.kind == read_request) return channel->serve_read(payload);
  if (label.kind != engine) return channel->take_read_reply(label.kind == read_refused);
  if (const Result<> taken = interface_.engine().receive(*channel, payload); !taken) fail(taken.error());
}

void Connection::tick(bool keepalive, bool peer_has_left) {
  for (const auto& pair : queue_pairs_) {
    if (pair->has_stopped()) ++pair->ticks_stopped, interface_.schedule(*this);
  }
  // Not every device says why a queue pair has gone into its error state.
  if (is_usable() && current_->has_flushed)
    repair(Cause::reset, skua::fail(UCS_ERR_CONNECTION_RESET, "the NIC has stopped it"), true);
  if (current_ == nullptr || !current_->is_sending()) return;
  bool waiting = state_ == State::connecting || awaits_key_ || (keepalive && endpoints_.empty());
  for (const auto& [id, endpoint] : endpoints_) {
    if (peer_has_left) endpoint->awaits_answer = false;
    waiting |= endpoint->is_waiting() || endpoint->awaits_answer;
  }
  for (const auto& [id, responder] : responders_) waiting |= responder->awaits_reads();
  reclaim_quota();
  // What is under way ends by itself, in success or when its retries run out.
  if ((!waiting && has_credit()) || current_->room + current_->unsignalled != kSendDepth || !control_.empty())
    return;
  Operation& probe =
      interface_.operations().take(nullptr, {.kind = Kind::probe, .flags = Operation::kControl});
  probe.signal();
  control_.push(probe);
  transmit();
}

bool Connection::is_writing(const Channel* endpoint) const {
  return any_operation([&](const Operation& operation) {
    const Channel* owner = operation.owner;
    return operation.is_put() &&
           (endpoint != nullptr ? owner == endpoint : owner != nullptr && !owner->is_responder());
  });
}

ucs_status_t Connection::flush() {
  ucs_status_t status = UCS_OK;
  for (const auto& [id, endpoint] : endpoints_) {
    if (endpoint->flush(nullptr) != UCS_OK) status = UCS_INPROGRESS;
  }
  return status;
}

}  // namespace skua::rc
