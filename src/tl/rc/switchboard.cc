#include "tl/rc/switchboard.h"

#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include <algorithm>

#include "base/log.h"
#include "base/random.h"

namespace skua::rc {
namespace {

using namespace std::chrono_literals;
using Kind = Handshake::Kind;

constexpr std::chrono::milliseconds kFirstPause = 20ms;
constexpr int kTicksInTimeout = 4;
constexpr int kRepeatsInTimeout = 16;  // once the pause has grown
constexpr unsigned kRepeatsAtOnce = 32;

void clear_counter(int fd) {
  eventfd_t count = 0;
  eventfd_read(fd, &count);
}

bool lacks_read_slots(const Error& error, const ibv_qp& qp, const Terms& own) {
  return error.system_error == EINVAL && qp.state == IBV_QPS_INIT && own.read_depth > 1;
}

}  // namespace

Result<std::unique_ptr<Switchboard>> Switchboard::open(const Port& port, std::uint64_t worker,
                                                       std::atomic<bool>& alert) {
  auto switchboard = std::make_unique<Switchboard>(port, worker, alert);
  SKUA_TRY(switchboard->start());
  return switchboard;
}

Switchboard::Switchboard(const Port& port, std::uint64_t worker, std::atomic<bool>& alert)
    : port_(port),
      alert_(alert),
      timeout_(std::chrono::round<Clock::duration>(std::chrono::duration<double>(port.options().timeout))),
      address_{.id = random_bits(), .worker = worker},
      datagrams_(port) {}

Switchboard::~Switchboard() {
  if (mark_.inherited()) return;
  port_.device().remove_listener(*this);
  const std::lock_guard lock(mutex_);
  datagrams_.finish_sending();
}

Result<> Switchboard::start() {
  bell_ = PrivateDescriptor(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
  if (!bell_) return system_failure("eventfd", errno);
  timer_ = PrivateDescriptor(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC));
  if (!timer_) return system_failure("timerfd_create", errno);
  SKUA_TRY(datagrams_.open());
  address_.datagram_qp = datagrams_.number();
  port_.device().add_listener(*this);
  SKUA_TRY(on_datagram_.start(datagrams_.fd(), [this] { serve(); }));
  return on_timer_.start(timer_.get(), [this] {
    clear_counter(timer_.get());
    serve();
  });
}

Result<> Switchboard::open_queues() {
  if (queues_ != nullptr) return {};
  auto opened = Queues::open(port_);
  SKUA_TRY(opened);
  queues_ = std::move(*opened);
  next_tick_ = Clock::now() + timeout_ / kTicksInTimeout;
  return {};
}

Result<Queues*> Switchboard::queues() {
  const std::lock_guard lock(mutex_);
  SKUA_TRY(open_queues());
  return queues_.get();
}

Handshake Switchboard::greeting(Kind kind, const Destination& to, std::uint64_t connection) const {
  return {.kind = kind,
          .recipient = to.interface.id,
          .connection = connection,
          .port = port_.address(),
          .interface = address_};
}

void Switchboard::say_last(const Line& line, Kind kind, ucs_status_t status) {
  Handshake last = greeting(kind, line.peer, line.said.connection);
  last.status = status;
  datagrams_.send(line.peer, last);
}

Result<QueuePair> Switchboard::call(const PortAddress& port, const InterfaceAddress& interface) {
  const auto peer = Destination::resolve(port_, port, interface);
  SKUA_TRY(peer);
  const std::lock_guard lock(mutex_);
  SKUA_TRY(open_queues());
  auto pair = queues_->make_pair();
  SKUA_TRY(pair);

  Line line{*peer, greeting(Kind::call, *peer, random_bits())};
  line.said.terms = pair->terms;
  const std::uint32_t qp = pair->terms.qp;
  const Clock::time_point now = Clock::now();
  lines_.insert_or_assign(qp, line);
  outgoing_[line.said.connection] = qp;
  ringing_[qp] = {pair->qp.get(), now + 2 * timeout_, now + kFirstPause, kFirstPause};
  datagrams_.send(line.peer, line.said);
  set_timer();
  return pair;
}

void Switchboard::end(std::uint32_t qp, ucs_status_t fault, const std::function<void()>& destroy) {
  if (mark_.inherited()) return;
  const std::lock_guard lock(mutex_);
  destroy();
  ringing_.erase(qp);
  std::erase_if(news_.answers, [&](const News::Answer& answer) { return answer.qp == qp; });
  std::erase_if(news_.endings, [&](const News::Ending& ending) { return ending.qp == qp; });
  const auto node = lines_.extract(qp);
  if (node.empty()) return;
  const Line& line = node.mapped();
  if (line.said.kind == Kind::call) {
    outgoing_.erase(line.said.connection);
    say_last(line, Kind::hang_up, fault);
  } else {
    incoming_.erase(line.said.connection);
    if (fault != UCS_OK) say_last(line, Kind::refuse, fault);
  }
  set_timer();
}

News Switchboard::take_news() {
  const std::lock_guard lock(mutex_);
  clear_counter(bell_.get());
  has_news_ = false;
  news_.queues = queues_.get();
  return std::exchange(news_, {});
}

void Switchboard::on_fault(const Fault& fault) {
  const std::lock_guard lock(mutex_);
  if (queues_ == nullptr) return;
  if (fault.qp != 0 ? lines_.contains(fault.qp) : fault.queue == nullptr || queues_->owns(fault.queue)) {
    report(fault.qp, fault.error);
  }
}

void Switchboard::serve() {
  const std::lock_guard lock(mutex_);
  for (const Handshake& handshake : datagrams_.receive()) handle(handshake);
  const Clock::time_point now = Clock::now();
  repeat_calls(now);
  if (!lines_.empty() && now >= next_tick_) {
    // Early enough for the timer's next expiry to find it due.
    next_tick_ = now + timeout_ / kTicksInTimeout - kFirstPause;
    news_.tick = true;
    ring_bell();
  }
  set_timer();
}

void Switchboard::handle(const Handshake& handshake) {
  // It is for a process that had our queue pair's number before us.
  if (handshake.recipient != address_.id) return;
  if (handshake.kind == Kind::call) return take_call(handshake);

  const auto& known = handshake.kind == Kind::hang_up ? incoming_ : outgoing_;
  const auto found = known.find(handshake.connection);
  if (found == known.end()) return;
  const std::uint32_t qp = found->second;
  if (handshake.kind == Kind::accept) return take_acceptance(qp, handshake.terms);
  if (handshake.kind == Kind::hang_up) {
    return report(qp, handshake.status == UCS_OK
                          ? fail(UCS_ERR_CANCELED, "the peer hung up")
                          : fail(handshake.status, "the peer gave it up ({}); its log has the cause",
                                 ucs_status_string(handshake.status)));
  }
  const bool ringing = ringing_.erase(qp) != 0;
  report(qp, fail(ringing ? UCS_ERR_UNREACHABLE : UCS_ERR_CONNECTION_RESET,
                  "the peer {} it ({}); its log has the cause", ringing ? "could not accept" : "ended",
                  ucs_status_string(handshake.status)));
}

void Switchboard::take_call(const Handshake& call) {
  if (const auto known = incoming_.find(call.connection); known != incoming_.end()) {
    const Line& line = lines_.at(known->second);
    return datagrams_.send(line.peer, line.said);
  }
  const auto peer = Destination::resolve(port_, call.port, call.interface);
  if (!peer) {
    log::report(port_.between(call.port, peer.error()), log::Level::diag);
    return;
  }
  Line line{*peer, greeting(Kind::accept, *peer, call.connection)};
  const auto terms = accept(call, *peer);
  if (!terms) {
    const Error error = port_.between(call.port, terms.error());
    if (log::first_time("refuse a call: " + terms.error().message)) log::report(error);
    return say_last(line, Kind::refuse, error.status);
  }
  line.said.terms = *terms;
  lines_.insert_or_assign(terms->qp, line);
  incoming_[call.connection] = terms->qp;
  ring_bell();
  datagrams_.send(line.peer, line.said);
}

Result<Terms> Switchboard::accept(const Handshake& call, const Destination& peer) {
  SKUA_TRY(open_queues());
  auto pair = queues_->make_pair();
  SKUA_TRY(pair);
  for (Terms& own = pair->terms;; own.read_depth /= 2) {
    const Result<> connected = queues_->connect(pair->qp.get(), own, call.terms, peer.path);
    if (connected) break;
    if (!lacks_read_slots(connected.error(), *pair->qp, own)) return connected.error();
  }
  return news_.arrivals
      .emplace_back(News::Arrival{std::move(*pair), call.port, call.interface.worker, call.terms})
      .pair.terms;
}

void Switchboard::take_acceptance(std::uint32_t qp, const Terms& peer) {
  const auto ringing = ringing_.find(qp);
  if (ringing == ringing_.end()) return;
  Line& line = lines_.at(qp);
  Terms& own = line.said.terms;
  const Result<> connected = queues_->connect(ringing->second.qp, own, peer, line.peer.path);
  if (!connected && lacks_read_slots(connected.error(), *ringing->second.qp, own)) {
    // The peer counts on the depth that was agreed, so a lower one takes a new call.
    say_last(line, Kind::hang_up, UCS_OK);
    outgoing_.erase(std::exchange(line.said.connection, random_bits()));
    outgoing_[line.said.connection] = qp;
    own.read_depth /= 2;
    return datagrams_.send(line.peer, line.said);
  }
  ringing_.erase(ringing);
  if (!connected) return report(qp, connected.error());
  news_.answers.push_back({qp, peer});
  ring_bell();
}

void Switchboard::repeat_calls(Clock::time_point now) {
  unsigned repeats = 0;
  for (auto next = ringing_.begin(); next != ringing_.end();) {
    const auto entry = next++;
    auto& [qp, ringing] = *entry;
    if (now >= ringing.deadline) {
      report(qp, fail(UCS_ERR_ENDPOINT_TIMEOUT,
                      "the peer has not answered for {} s: it has gone, or the network does not reach it",
                      2 * port_.options().timeout));
      ringing_.erase(entry);
    } else if (now >= ringing.next && repeats++ < kRepeatsAtOnce) {
      const Line& line = lines_.at(qp);
      datagrams_.send(line.peer, line.said);
      ringing.pause = std::min(2 * ringing.pause, timeout_ / kRepeatsInTimeout);
      ringing.next = now + ringing.pause;
    }
  }
}

void Switchboard::report(std::uint32_t qp, Error error) {
  news_.endings.push_back({qp, std::move(error)});
  ring_bell();
}

void Switchboard::ring_bell() {
  if (has_news_.exchange(true)) return;
  alert_ = true;
  eventfd_write(bell_.get(), 1);
}

void Switchboard::set_timer() {
  Clock::duration period = lines_.empty() ? 0s : timeout_ / kTicksInTimeout;
  if (!ringing_.empty() || datagrams_.is_broken()) period = kFirstPause;
  if (std::exchange(timer_period_, period) == period) return;
  const timespec every{period / 1s, period % 1s / 1ns};
  const itimerspec schedule{every, every};
  timerfd_settime(timer_.get(), 0, &schedule, nullptr);
}

}  // namespace skua::rc
