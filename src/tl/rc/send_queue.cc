// How a connection's operations become work requests, and complete.
#include <algorithm>

#include "tl/rc/connection.h"
#include "tl/rc/interface.h"

namespace skua::rc {
namespace {

using Kind = Operation::Kind;
using Local = Operation::Local;
using Remote = Operation::Remote;

constexpr std::size_t kRequestsInBatch = 4;

// By Operation::Kind.
constexpr ibv_wr_opcode kOpcodes[] = {IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ,
                                      IBV_WR_RDMA_WRITE};

unsigned right_for(Kind kind) {
  return kind == Kind::write ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ;
}

// It keeps its place, so that continuations run in order.
void make_probe(Operation& operation) {
  operation.head.kind = Kind::probe;
  operation.head.flags &= ~(Operation::kCancelled | Operation::kBorrowed);
}

// The NIC knows nothing of reads that went as requests, so it cannot hold a fence or a flush back for them.
bool must_wait_for_reads(Operation& operation, const QueuePair& pair) {
  if (pair.peer.read_depth != 0 || operation.has(Operation::kPastReads)) return false;
  const bool is_barrier = operation.has(Operation::kFenced) || operation.head.kind >= Kind::probe;
  if (is_barrier && !operation.has(Operation::kCancelled) && operation.owner != nullptr &&
      operation.owner->awaits_reads())
    return true;
  operation.head.flags |= Operation::kPastReads;
  return false;
}

// A responder's write needs no count: nobody looks at its bytes before the reply behind it.
void note_counting(Operation& operation, const QueuePair& pair) {
  operation.head.flags &= ~Operation::kCounted;
  if (!pair.peer.counts_puts || !operation.is_put()) return;
  if (operation.owner != nullptr && operation.owner->is_responder()) return;
  operation.head.flags |= Operation::kCounted;
  operation.head.label = Label{Label::Kind::put}.bits();
}

}  // namespace

bool Connection::has_operations_of(const Channel& channel) const {
  return any_operation([&](const Operation& operation) { return operation.owner == &channel; });
}

SendBuffer* Connection::take_buffer(bool urgent) {
  if (SendBuffer* buffer = interface_.send_buffers().take()) return buffer;
  const auto grown = interface_.send_buffers().grow(urgent);
  if (!grown) fail(grown.error());
  return grown ? *grown : nullptr;
}

void Connection::offer_quota(Channel& channel) {
  if (!has_room() || !control_.empty() || current_->max_inline() < sizeof(std::uint64_t)) return;
  const QueuePair& pair = *current_;
  const int quota = std::min(
      {pair.credits, pair.room, kMostUnsignalled - pair.unsignalled, pair.queues.room - pair.queues.scarce});
  if (quota <= 0) return;
  count_short_messages(quota);
  channel.quota = quota;
  channel.quota_payload = pair.max_inline() - sizeof(std::uint64_t);
  quota_holder_ = &channel;
}

void Connection::take_quota_back() {
  count_short_messages(-std::exchange(std::exchange(quota_holder_, nullptr)->quota, 0));
}

void Connection::count_short_messages(int count) {
  QueuePair& pair = *current_;
  pair.reserve(count);
  pair.credits -= count;
  pair.unsignalled += count;
  pair.messages_sent += count;
  pair.packets_sent += count;
}

bool Connection::mark(Channel& channel, uct_completion_t* completion) {
  reclaim_quota();
  if (state_ != State::open || !unsent_.empty() || current_->unsignalled != 0 || sent_.empty()) return false;
  if (completion == nullptr) return true;
  Operation& marker = interface_.operations().take(&channel, {.kind = Kind::marker});
  marker.signal({.completion = completion});
  marker.requests = 0;
  sent_.push(marker);
  return true;
}

// A queue pair is not used before the one before it has drained.
OperationList* Connection::next_list() {
  if (queue_pairs_.size() != 1 || !current_->is_sending() || current_->room <= 0) return nullptr;
  OperationList* list = !control_.empty() ? &control_ : !replies_.empty() ? &replies_ : &unsent_;
  if (list->empty() || (list != &control_ && state_ != State::open)) return nullptr;
  if (current_->queues.room > 0) return list;
  interface_.await_room(*this);
  return nullptr;
}

void Connection::transmit() {
  reclaim_quota();
  std::array<Request, kRequestsInBatch> batch;
  for (std::size_t count = batch.size(); count == batch.size();) {
    count = 0;
    while (OperationList* list = count < batch.size() ? next_list() : nullptr) {
      if (!prepare(*list->first(), batch[count])) {
        // It may have asked for a key.
        if (list != &control_ && !control_.empty()) continue;
        break;
      }
      sent_.push(list->pop());
      if (count != 0) batch[count - 1].request.next = &batch[count].request;
      ++count;
    }
    if (count != 0 && !current_->has_stopped()) ring_doorbell(batch.front().request);
  }
}

// False if it has to wait.
bool Connection::prepare(Operation& operation, Request& made) {
  QueuePair& pair = *current_;
  Channel* owner = operation.owner;
  const auto refused = [&](const Error& error) {
    owner != nullptr ? refuse(*owner, &operation, error) : cancel(operation, error.status);
    return state_ != State::ended && prepare(operation, made);
  };
  if (must_wait_for_reads(operation, pair)) return false;
  if (operation.has(Operation::kCancelled) || operation.head.kind == Kind::marker) make_probe(operation);
  if (operation.head.kind == Kind::read && pair.peer.read_depth == 0) {
    const Result<> requested = owner != nullptr ? owner->request_instead(operation) : stale_key();
    if (!requested) return refused(requested.error());
  }
  note_counting(operation, pair);
  if (operation.takes_credit() && pair.credits <= 0) return false;

  ibv_send_wr& request = made.request = {};
  if (operation.head.kind != Kind::send && !name_remote(operation, request)) return false;
  const auto pieces = name_local(operation, made.pieces);
  if (!pieces) return state_ != State::ended && refused(pieces.error());
  if (!operation.has(Operation::kSignalled) &&
      (pair.unsignalled == kMostUnsignalled || pair.queues.room <= pair.queues.scarce)) {
    operation.signal();
  }
  const bool is_signalled = operation.has(Operation::kSignalled);
  const bool is_inline =
      operation.head.local == Local::bytes && *pieces != 0 && made.pieces[0].addr == operation.own_piece.addr;
  request.wr_id = reinterpret_cast<std::uintptr_t>(&operation) | QueuePair::kSendBit;
  request.opcode = operation.has(Operation::kCounted) ? IBV_WR_RDMA_WRITE_WITH_IMM
                                                      : kOpcodes[static_cast<int>(operation.head.kind)];
  request.imm_data = Label::to_wire(operation.head.label);
  request.sg_list = made.pieces.data();
  request.num_sge = *pieces;
  request.send_flags = (is_signalled ? IBV_SEND_SIGNALED : 0) | (is_inline ? IBV_SEND_INLINE : 0) |
                       (operation.has(Operation::kFenced) ? IBV_SEND_FENCE : 0);

  pair.reserve(1);
  pair.packets_sent += pair.packets_for(operation.length());
  if (operation.takes_credit()) --pair.credits, ++pair.messages_sent;
  ++pair.unsignalled;
  if (is_signalled) {
    operation.requests = std::exchange(pair.unsignalled, 0);
    operation.posted_on = &pair;
  }
  return true;
}

bool Connection::name_remote(Operation& operation, ibv_send_wr& request) {
  const QueuePair& pair = *current_;
  const Kind kind = operation.head.kind;
  RemoteAddress remote = operation.remote;
  if (kind == Kind::probe || operation.head.remote != Remote::address) {
    remote = kind == Kind::read ? pair.peer.source : pair.peer.sink;
  } else if (!pair.way.to_home) {
    const auto known = peer_keys_.find(remote.key);
    if (known == peer_keys_.end() ||
        !known->second.admits(remote.address, operation.length(), right_for(kind))) {
      if (!std::exchange(awaits_key_, true)) {
        key_wanted_by_ = &operation;
        send_control({Label::Kind::key_request}, {remote.key});
      }
      return false;
    }
    remote.key = known->second.remote;
  }
  request.wr.rdma = {remote.address, remote.key};
  return true;
}

Result<int> Connection::name_local(Operation& operation, std::span<ibv_sge> pieces) {
  const QueuePair& pair = *current_;
  const std::uint32_t length = operation.own_piece.length;
  int count = 1;
  if (operation.head.kind == Kind::probe || (operation.head.local == Local::bytes && length == 0)) return 0;
  if (operation.head.local == Local::sink) return pieces[0] = pair.queues.local_sink(length), 1;
  if (operation.head.local == Local::pieces) {
    count = static_cast<int>(operation.piece_count);
    std::copy_n(operation.pieces.begin(), count, pieces.begin());
  } else if (length <= pair.max_inline()) {
    return pieces[0] = operation.own_piece, 1;
  } else {
    if (!operation.has(Operation::kSignalled)) operation.signal();
    if (operation.bounce == nullptr) operation.bounce = take_buffer(true);
    if (operation.bounce == nullptr) return Error{};
    std::memcpy(operation.bounce->data, operation.bytes, length);
    pieces[0] = operation.bounce->piece(length);
  }
  if (pair.way.from_home) return count;
  for (ibv_sge& piece : pieces.first(count)) {
    const auto keys = interface_.device().regions().translate_local(piece.lkey, pair.way.rail->device());
    SKUA_TRY(keys);
    piece.lkey = keys->local;
  }
  return count;
}

void Connection::take_key(std::span<const std::byte> reply) {
  constexpr std::size_t kMostKeys = 4096;
  if (!std::exchange(awaits_key_, false)) return;
  Operation& operation = *key_wanted_by_;
  // It may have been cancelled, and posted as a probe.
  if ((&operation != unsent_.first() && &operation != replies_.first()) ||
      operation.head.kind == Kind::send || operation.has(Operation::kCancelled) ||
      operation.remote.key != word_at(reply, 0)) {
    return;
  }
  if (peer_keys_.size() == kMostKeys) peer_keys_.clear();
  const Keys& keys =
      peer_keys_[operation.remote.key] = {.remote = static_cast<std::uint32_t>(word_at(reply, 1)),
                                          .address = word_at(reply, 2),
                                          .length = word_at(reply, 3),
                                          .access = static_cast<unsigned>(word_at(reply, 4))};
  if (keys.admits(operation.remote.address, operation.length(), right_for(operation.head.kind))) return;
  operation.owner != nullptr ? refuse(*operation.owner, &operation, stale_key())
                             : cancel(operation, UCS_ERR_CANCELED);
}

void Connection::fail_to_post(int error) { fail(verbs::failure("ibv_post_send", error)); }

void Connection::cancel(Operation& operation, ucs_status_t status) {
  operation.head.flags |= Operation::kCancelled;
  if (operation.has(Operation::kSignalled)) operation.then.status = status;
}

void Connection::complete(QueuePair& on, std::uint64_t wr_id) {
  auto* operation = reinterpret_cast<Operation*>(wr_id & ~QueuePair::kSendBit);
  if (wr_id == QueuePair::kStopMarker) {
    on.awaits_marker = false;
    return interface_.schedule(*this);
  }
  if (operation == nullptr || operation->posted_on != &on) return;
  on.reserve(-operation->requests);
  if (operation->has(Operation::kControl)) {
    const bool is_resume = Label::of(operation->head.label).kind == Label::Kind::resume;
    if (is_resume && !on.has_stopped()) reports_.clear(), aborted_.clear();
  } else if (operation->head.kind != Kind::probe) {
    strikes_ = 0;
  }
  finish(*operation);
  while (!sent_.empty() && sent_.first()->head.kind == Kind::marker) finish(*sent_.first());
  if (!unsent_.empty() || !control_.empty() || !replies_.empty()) transmit();
}

void Connection::finish(Operation& last) {
  const Continuation then = last.then;
  Channel* owner = last.owner;
  if (last.bounce != nullptr) interface_.send_buffers().give_back(*last.bounce);
  interface_.operations().give_back(sent_.pop_through(last), last);
  if (owner != nullptr) return owner->finish(then);
  if (then.buffer != nullptr) interface_.send_buffers().give_back(*then.buffer);
}

// For operations that have no owner.
void Connection::discard(OperationList& list) {
  while (!list.empty()) {
    Operation& operation = list.pop();
    if (operation.has(Operation::kSignalled)) {
      for (SendBuffer* buffer : {operation.bounce, operation.then.buffer}) {
        if (buffer != nullptr) interface_.send_buffers().give_back(*buffer);
      }
    }
    interface_.operations().give_back(operation, operation);
  }
}

}  // namespace skua::rc
