#pragma once

#include <atomic>
#include <cstdint>
#include <unordered_map>
#include <vector>

#include "tl/rc/buffers.h"
#include "tl/rc/connection_events.h"
#include "tl/rc/rail.h"

namespace skua::rc {

// What the queue pairs of one interface share on one rail. Any thread may use the const methods and the
// budget; the rest is for the worker.
class Queues final : EventListener {
 public:
  Queues(const Rail& rail, const verbs::Options& options, ConnectionEvents& events);
  Queues(const Queues&) = delete;
  Queues& operator=(const Queues&) = delete;
  ~Queues() = default;

  Result<> open();

  const Rail& rail() const { return rail_; }
  ConnectionEvents& events() const { return events_; }
  ibv_cq* cq() const { return completions_.get(); }
  verbs::SignallingQueue& completions() { return completions_; }

  // Null on a NIC that has none, where each queue pair takes buffers of its own out of a budget.
  ibv_srq* shared_queue() const { return shared_queue_.get(); }
  ReceiveBuffers& shared_buffers() { return shared_buffers_; }
  int shared_credits() const { return first_buffers_ / 4; }
  Result<int> take_from_budget();
  void return_to_budget(int buffers) { budget_ += buffers; }

  // Adds to the shared buffers, if the queue pairs have become too many for them.
  void follow_peers();

  RemoteAddress source() const { return {source_.address(), source_.remote_key()}; }
  RemoteAddress sink() const { return {sink_.address(), sink_.remote_key()}; }
  ibv_sge local_sink(std::uint32_t length) const { return {sink_.address(), length, sink_.local_key()}; }

  // Work requests that the completion queue has room for. After an error every one completes, signalled or
  // not. Unsignalled ones may keep their room for ever, so below `scarce` all are signalled.
  int room = 0;
  int scarce = 0;

  std::uint32_t recent_number = 0;  // no queue pair of ours has 0
  QueuePair* recent = nullptr;
  std::unordered_map<std::uint32_t, QueuePair*> queue_pairs;  // by number
  std::vector<ibv_wc> backlog;                                // out of the queue, and not yet handled

 private:
  void on_event(const ibv_async_event& event) override;

  const Rail& rail_;
  ConnectionEvents& events_;
  int most_buffers_;
  int first_buffers_;
  std::atomic<int> budget_;
  PinnedMemory source_;
  PinnedMemory sink_;
  ReceiveBuffers shared_buffers_;
  verbs::SignallingQueue completions_;
  verbs::Owned<ibv_srq> shared_queue_;
};

}  // namespace skua::rc
