// How a connection goes from one queue pair to the next, and loses or repeats nothing:
//   1. Each side stops the old one, and handles all its completions.
//   2. On the new one it tells the peer how many messages and packets had arrived.
//   3. With the peer's report, it posts again what had not.
#include <algorithm>

#include "base/log.h"
#include "md/gpu/vendors.h"
#include "tl/rc/connection.h"
#include "tl/rc/interface.h"

namespace skua::rc {
namespace {

using Kind = Operation::Kind;
using Event = ConnectionEvent::Kind;

constexpr int kMostStrikes = 4;
constexpr std::size_t kReportWords = 2;
constexpr std::size_t kMostReports = kMaxShort / (kReportWords * sizeof(std::uint64_t));
constexpr std::uint64_t kNoPackets = UINT32_MAX;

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

// A put with a bad key fails the receive that would have counted it. That is the sender's fault, who has the
// queue pair replaced.
bool is_refused_put(const ibv_wc& completion) {
  return (completion.wr_id & QueuePair::kSendBit) == 0 &&
         (completion.status == IBV_WC_LOC_ACCESS_ERR || completion.status == IBV_WC_REM_ACCESS_ERR);
}

}  // namespace

QueuePair* Connection::find(std::uint64_t queue_pair) const {
  const auto found = std::ranges::find(queue_pairs_, queue_pair, [](const auto& pair) { return pair->id; });
  return found != queue_pairs_.end() ? found->get() : nullptr;
}

void Connection::attach(std::shared_ptr<QueuePair> pair, const std::string& cause) {
  stop();
  pair->connection = this;
  peer_worker_ = pair->peer_worker;
  interface_.note_path(way_, pair->way, cause);
  way_ = pair->way;
  current_ = queue_pairs_.emplace_back(std::move(pair)).get();
  qp_ = current_->get();
  resume_sent_ = resume_received_ = false;
  if (state_ == State::ended) stop();
}

void Connection::handle(ConnectionEvent& event) {
  QueuePair* pair = find(event.queue_pair);
  interface_.schedule(*this);
  if (event.kind == Event::last_receive && pair != nullptr) pair->saw_last_receive = pair->has_flushed = true;
  if (state_ == State::ended) return;
  const bool is_live = pair != nullptr && !pair->has_stopped();
  const Error gone = skua::fail(UCS_ERR_CONNECTION_RESET, "the peer has closed it");
  if (event.kind == Event::ready && is_live) {
    // The peer may already have driven it into its error state.
    if (const Result<> sending = pair->start_sending(event.read_depth); !sending)
      repair(Cause::reset, sending.error(), true);
  } else if (event.kind == Event::reset && is_live) {
    repair(Cause::reset, event.error, !sent_.empty());
  } else if (event.kind == Event::kept && (current_ == nullptr || current_->has_stopped())) {
    if (!interface_.manager().recover(id_, last_queue_pair_, Cause::reset, gone)) fail(gone);
  } else if (event.kind == Event::failed) {
    end(event.error);
  } else if (event.kind == Event::closed) {
    // Idle endpoints outlive their peer at the end of any job. One that is used again runs out of retries.
    peer_has_closed_ = true;
    if (endpoints_.empty()) return end({UCS_ERR_CANCELED, {}});
    if (state_ != State::open && (!is_usable() || current_->resumes)) fail(gone);
  }
}

void Connection::stop() {
  if (current_ == nullptr || current_->has_stopped()) return;
  reclaim_quota();
  if (state_ == State::open) state_ = State::connecting;
  last_queue_pair_ = current_->id;
  current_->stop();
  current_->queues.recent_number = 0;
  discard(control_);
  peer_keys_.clear();
  awaits_key_ = false;
  interface_.schedule(*this);
}

void Connection::repair(Cause cause, const Error& error, bool is_strike) {
  if (state_ == State::ended) return;
  stop();
  if (is_strike && ++strikes_ > kMostStrikes) return fail(error);
  if (cause == Cause::reset && endpoints_.empty()) return release();
  if (!interface_.manager().recover(id_, last_queue_pair_, cause, error)) fail(error);
}

void Connection::lose(const Queues& queues, const Error& error) {
  if (!is_usable() || &current_->queues != &queues) return;
  // Only a device that has died is not tried again.
  queues.rail().is_down ? repair(Cause::path_lost, error, true) : fail(error);
}

void Connection::complete_with_error(QueuePair& on, const ibv_wc& completion) {
  interface_.schedule(*this);
  if (completion.wr_id == QueuePair::kStopMarker) on.awaits_marker = false;
  on.has_flushed = true;
  if (state_ == State::ended || completion.status == IBV_WC_WR_FLUSH_ERR) return;
  if (on.counts_puts && is_refused_put(completion)) return;

  Operation* operation = sent_.first();
  while (operation != nullptr &&
         (reinterpret_cast<std::uintptr_t>(operation) | QueuePair::kSendBit) != completion.wr_id)
    operation = operation->next;
  const Error error =
      skua::fail(status_of(completion.status), "{} (completion status {}, vendor code {:#x}){}",
                 ibv_wc_status_str(completion.status), static_cast<int>(completion.status),
                 completion.vendor_err, advice_on(completion.status, operation));
  const bool is_live = !on.has_stopped();
  if (error.status == UCS_ERR_ENDPOINT_TIMEOUT)
    return is_live ? repair(Cause::path_lost, error, true) : void();
  const bool is_refusal = error.status == UCS_ERR_CONNECTION_RESET && operation != nullptr;
  // Its memory may have gone since it was cancelled, or since the queue pair was stopped.
  const bool is_expected = !is_live || (operation != nullptr && operation->owner == nullptr);
  if (!is_refusal && !is_expected) return fail(error);
  // On the peer's other rail we may have used an old translation of the key, and the next one tells.
  if (operation != nullptr && operation->owner == nullptr) cancel(*operation, error.status);
  if (is_refusal && operation->owner != nullptr && on.way.to_home)
    refuse(*operation->owner, operation, error);
  if (is_live) repair(Cause::reset, error, !is_refusal || !on.way.to_home);
}

std::string Connection::advice_on(ibv_wc_status status, const Operation* operation) const {
  if (status == IBV_WC_RETRY_EXC_ERR) {
    return ": the peer has gone, or the network does not carry packets between these two addresses";
  }
  if (status == IBV_WC_REM_ACCESS_ERR || status == IBV_WC_REM_OP_ERR) return ": " + stale_key().message;
  if (status != IBV_WC_LOC_PROT_ERR || operation == nullptr || !operation->has(Operation::kBorrowed))
    return {};
  const ibv_sge& piece = operation->pieces[operation->piece_count - 1];
  const auto allocation = md::classify(reinterpret_cast<const void*>(piece.addr));
  if (!allocation) return {};
  const Device& device = way_->rail->device();
  const md::Reason reason = md::explain_path_fault(*allocation, {device.name(), device.imports_dmabuf()});
  return fmt::format(": {} [{}] Fix: {}", reason.text, reason.code, reason.fix);
}

bool Connection::advance() {
  while (!queue_pairs_.empty() && queue_pairs_.front()->has_drained()) retire_oldest();
  if (state_ == State::ended) {
    while (!responders_.empty()) close_responder(responders_.begin()->first, true);
    return !endpoints_.empty() || !queue_pairs_.empty();
  }
  if (state_ == State::connecting && queue_pairs_.size() == 1 && current_->is_sending()) {
    if (!current_->resumes) {
      reports_.clear();
      state_ = State::open;
    } else {
      if (!std::exchange(resume_sent_, true)) send_resume();
      if (resume_received_ && state_ != State::ended) resume();
    }
  }
  transmit();
  return true;
}

void Connection::retire_oldest() {
  const std::shared_ptr<QueuePair> pair = std::move(queue_pairs_.front());
  queue_pairs_.erase(queue_pairs_.begin());
  if (current_ == pair.get()) current_ = nullptr;
  interface_.forget(*pair);
  if (state_ != State::ended) reports_.push_back(pair->report());

  Doubt doubt{pair->id, pair->messages_sent, pair->packets_sent};
  std::uint32_t packets = 0;
  OperationList control;
  const bool had_doubts = !in_doubt_.empty();
  while (!sent_.empty()) {
    Operation& operation = sent_.pop();
    if (operation.head.kind != Kind::marker) packets += pair->packets_for(operation.length());
    operation.last_packet = packets;
    operation.posted_on = nullptr;
    if (operation.takes_credit()) --doubt.messages;
    (operation.has(Operation::kControl) ? control : in_doubt_).push(operation);
  }
  discard(control);
  doubt.packets -= packets;
  // While there are doubts, a queue pair carries only control messages.
  if (!had_doubts) doubt_ = doubt;
}

void Connection::send_resume() {
  if (reports_.size() > kMostReports) {
    return fail(skua::fail(UCS_ERR_ENDPOINT_TIMEOUT, "{} queue pairs in a row have failed", reports_.size()));
  }
  for (const std::uint32_t id : aborted_) send_control({Label::Kind::abort, false, id});
  Operation& message = interface_.operations().take(
      nullptr, {.label = Label{Label::Kind::resume}.bits(), .flags = Operation::kControl});
  for (const Report& report : reports_)
    message.carry(
        {report.queue_pair, report.messages | (report.packets ? *report.packets : kNoPackets) << 32});
  message.signal();
  control_.push(message);
}

void Connection::take_resume(std::span<const std::byte> payload) {
  for (std::size_t at = 0; at < payload.size() / sizeof(std::uint64_t); at += kReportWords) {
    const std::uint64_t counts = word_at(payload, at + 1);
    Report& report =
        peer_reports_.emplace_back(Report{word_at(payload, at), static_cast<std::uint32_t>(counts), {}});
    if (counts >> 32 != kNoPackets) report.packets = counts >> 32;
  }
  interface_.schedule(*this);
}

void Connection::resume() {
  for (const std::uint32_t id : std::exchange(peer_aborted_, {})) close_responder(id, true);
  const std::vector<Report> reports = std::exchange(peer_reports_, {});
  const auto found = std::ranges::find(reports, doubt_.queue_pair, &Report::queue_pair);
  // With no report, the peer never had that queue pair.
  const Result<> settled = settle_doubts(found != reports.end() ? *found : Report{0, 0, 0});
  if (!settled) return fail(settled.error());
  in_doubt_.append(unsent_);
  unsent_.append(in_doubt_);
  if (state_ == State::connecting && is_usable()) state_ = State::open;
}

// A responder executes requests in order, so what has arrived is the start of the list. It ends no earlier
// than at the last message that the peer has counted, and before the next one. In between the packet number
// decides.
Result<> Connection::settle_doubts(const Report& report) {
  if (in_doubt_.empty()) return {};
  std::uint32_t arrived = report.messages - doubt_.messages;
  std::optional<std::uint32_t> packets;
  if (report.packets) packets = (*report.packets - doubt_.packets) & kPacketMask;
  if (packets > kPacketMask / 2) packets.reset();

  bool is_past_end = false;
  for (Operation* operation = in_doubt_.first(); operation != nullptr; operation = operation->next) {
    bool has_arrived = arrived != 0;
    if (operation->takes_credit()) {
      has_arrived ? --arrived : is_past_end = true;
    } else if (!has_arrived && !is_past_end && packets) {
      has_arrived = operation->last_packet <= *packets;
    }
    // The bytes of a read may have been lost on their way back.
    const bool wants_reply =
        operation->head.kind == Kind::read && operation->head.local == Operation::Local::pieces;
    if (has_arrived && !wants_reply) operation->head.flags |= Operation::kCancelled;
  }
  if (arrived == 0) return {};
  return skua::fail(UCS_ERR_IO_ERROR, "the peer's NIC has lost messages that it had acknowledged");
}

void Connection::serve_key(QueuePair& from, std::uint32_t key) {
  const auto found = interface_.device().regions().translate_remote(key, from.way.rail->device());
  if (!found && found.error().status != UCS_ERR_NO_ELEM) {
    log::error("{} cannot stand in for {}: {}", from.way.rail->port().name(), interface_.port().name(),
               found.error().message);
  }
  const Keys keys = found ? *found : Keys{};
  send_control({Label::Kind::key_reply}, {key, keys.remote, keys.address, keys.length, keys.access});
}

}  // namespace skua::rc
