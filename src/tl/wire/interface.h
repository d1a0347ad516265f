#pragma once

#include <chrono>
#include <cstddef>
#include <mutex>
#include <unordered_set>
#include <vector>

#include "base/counters.h"
#include "base/ucx/interface.h"
#include "tl/transfer/engine.h"
#include "tl/wire/domain.h"
#include "tl/wire/endpoint.h"
#include "tl/wire/events.h"
#include "tl/wire/worker.h"

namespace skua::wire {

Error too_long(const char* operation, std::size_t length, std::size_t limit);

// What the interfaces of all wires do alike: they run the transfer engine and the pending queues, and see to
// it that a worker which only sleeps, or which UCP does not progress, still serves its peers.
class Interface : public ucx::Interface {
 public:
  // The derived destructor abandons its links and then calls shut_down(), while its pool is still there.
  Interface(const ucx::InterfaceArguments& arguments, const uct_iface_ops_t& data_path, Events events,
            transfer::PoolSource pool);

  void activate() final;
  void destroy() final;
  int event_fd() const final { return events_.fd(); }
  ucs_status_t arm(unsigned events) final;

  ucs_status_t flush(unsigned flags) final;

  // The staged half; a wire adds its own.
  ucs_status_t fence() override;

  // For Link::take_error_notice().
  void fail_endpoints_to(std::uint64_t peer, const Error& notice);

  // Not to be kept: progress looks at the engine only after this has been called.
  transfer::Engine& engine() {
    stirred_ = true;
    return engine_;
  }
  bool has_mappings() { return engine_.has_mappings(); }
  Counters& counters() { return counters_; }
  Events& events() { return events_; }
  Domain& domain() const { return *static_cast<Domain*>(md); }
  md::Registry& registry() const { return domain().registry(); }

  Worker& shared() const { return *shared_; }

  // For the Worker.
  void engage() { ucx::Interface::keep_progressing(true); }
  unsigned progress_deferring();
  unsigned run_deferred();
  bool has_deferred_too_much() const;
  bool is_copying() const { return engine_.is_running(); }
  bool arm_responder();

 protected:
  // The atomics that the engine serves, on every kind of memory.
  static void advertise_atomics(uct_iface_attr_t& attributes);

  void keep_progressing(bool keep) {
    if (keep) shared_->engage();
  }

  // A wire's progress() handles what has arrived or completed, and ends with this. A wire calls
  // keep_progressing() while it has connections, and makes a descriptor in events() readable for the first.
  unsigned finish_progress(unsigned handled) {
    return stirred_ || !progress_enabled() ? follow_up(handled) : handled;
  }

  // Asks for a descriptor in events() to become readable at the next event. False if one is waiting.
  virtual bool prepare_to_sleep(unsigned events) = 0;

  // The wire's own half of flush(). False while something is under way.
  virtual bool flush_wire() = 0;

  // Whether a put that the wire does by itself is under way.
  virtual bool is_writing() const { return false; }

  void shut_down();

 private:
  friend class Endpoint;

  unsigned resume() final { return shared_->resume(); }
  bool prepare_flush() final;
  bool may_still_fail() const { return engine_.has_transfers() || is_writing(); }
  bool may_drop_endpoint_error(bool has_error) const;
  bool has_error() const;
  bool is_flushed() const;
  transfer::Engine& engine_for(Endpoint& endpoint);
  void forget_staging(Endpoint& endpoint);
  void attend_to(Endpoint& endpoint);
  [[gnu::noinline]] unsigned follow_up(unsigned count);
  unsigned run_attention();
  bool is_due() const { return due_ && (engine_.has_work() || !attention_.empty()); }
  ucs_status_t arm_unattended(unsigned events);

  std::shared_ptr<Worker> shared_;
  ucx::DeferredCalls deferred_;
  ProcessMark process_;

  std::mutex endpoints_mutex_;  // see Endpoint
  std::unordered_set<Endpoint*> endpoints_;

  Counters counters_;
  Events events_;
  transfer::Engine engine_;
  std::vector<Endpoint*> attention_;  // have pending requests, have failed, or are to be deleted
  std::vector<Endpoint*> attending_;
  std::unordered_set<Endpoint*> staging_;  // have used the engine
  bool stirred_ = false;                   // the engine or an endpoint may have work
  bool due_ = false;                       // work has come, or got on, since progress last found it stuck
  bool has_just_posted_ = false;           // to the engine, since the last progress or flush
  bool flush_gave_up_ = false;             // waiting for transfers that have still not ended

  // While UCP has not enabled progress:
  bool worked_lately_ = false;
  unsigned polls_since_arm_ = 0;
  std::chrono::microseconds nap_{0};
};

}  // namespace skua::wire
