#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "base/private_descriptor.h"
#include "tl/rc/async_handler.h"
#include "tl/rc/datagrams.h"
#include "tl/rc/queues.h"

namespace skua::rc {

// What the switchboard has for the worker.
struct News {
  struct Arrival {
    QueuePair pair;
    PortAddress port;
    std::uint64_t worker;
    Terms peer;
  };
  struct Answer {
    std::uint32_t qp;
    Terms peer;
  };
  struct Ending {
    std::uint32_t qp;  // 0 for all
    Error error;
  };

  Queues* queues = nullptr;
  std::vector<Arrival> arrivals;
  std::vector<Answer> answers;
  std::vector<Ending> endings;
  bool tick = false;  // a quarter of the timeout has passed
};

// Makes the connections of one interface. It answers and repeats handshakes on UCX's asynchronous thread, so
// that neither side's worker has to progress for them. The public methods are for the worker.
class Switchboard final : FaultListener {
 public:
  // Sets `alert` whenever news comes, so that an idle worker has one flag to look at.
  static Result<std::unique_ptr<Switchboard>> open(const Port& port, std::uint64_t worker,
                                                   std::atomic<bool>& alert);
  Switchboard(const Port& port, std::uint64_t worker, std::atomic<bool>& alert);
  ~Switchboard();

  const InterfaceAddress& address() const { return address_; }

  // Made at first need, since most interfaces never carry anything.
  Result<Queues*> queues();

  // An answer or an ending follows.
  Result<QueuePair> call(const PortAddress& port, const InterfaceAddress& interface);

  // Tells the peer, unless it called us and there is no `fault`. Runs `destroy` while no other queue pair
  // can take the number.
  void end(std::uint32_t qp, ucs_status_t fault, const std::function<void()>& destroy);

  // Readable while there is news.
  int fd() const { return bell_.get(); }
  bool has_news() const { return has_news_; }
  News take_news();

 private:
  using Clock = std::chrono::steady_clock;

  struct Line {
    Destination peer;
    Handshake said;  // our call or acceptance
  };

  struct Ringing {
    ibv_qp* qp;
    Clock::time_point deadline;
    Clock::time_point next;
    Clock::duration pause;
  };

  Result<> start();
  Result<> open_queues();
  Handshake greeting(Handshake::Kind kind, const Destination& to, std::uint64_t connection) const;
  void say_last(const Line& line, Handshake::Kind kind, ucs_status_t status);

  void on_fault(const Fault& fault) override;
  void serve();
  void handle(const Handshake& handshake);
  void take_call(const Handshake& call);
  Result<Terms> accept(const Handshake& call, const Destination& peer);
  void take_acceptance(std::uint32_t qp, const Terms& peer);
  void repeat_calls(Clock::time_point now);
  void report(std::uint32_t qp, Error error);
  void ring_bell();
  void set_timer();

  const Port& port_;
  std::atomic<bool>& alert_;
  const Clock::duration timeout_;
  InterfaceAddress address_;
  ProcessMark mark_;
  PrivateDescriptor bell_;
  PrivateDescriptor timer_;
  std::atomic<bool> has_news_ = false;

  std::mutex mutex_;
  Datagrams datagrams_;
  std::unique_ptr<Queues> queues_;
  std::unordered_map<std::uint32_t, Line> lines_;  // by our queue pair, as is the next
  std::unordered_map<std::uint32_t, Ringing> ringing_;
  std::unordered_map<std::uint64_t, std::uint32_t> outgoing_;  // connection -> our queue pair
  std::unordered_map<std::uint64_t, std::uint32_t> incoming_;
  Clock::time_point next_tick_;
  Clock::duration timer_period_{0};
  News news_;

  AsyncHandler on_datagram_;
  AsyncHandler on_timer_;
};

}  // namespace skua::rc
