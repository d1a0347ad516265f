#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "base/private_descriptor.h"
#include "base/result.h"

namespace skua::rc {

class QueuePair;
class Queues;

// What UCX's asynchronous thread tells an interface.
struct ConnectionEvent {
  enum class Kind : std::uint8_t {
    attached,       // `made` receives from now on
    ready,          // and the peer's does too
    kept,           // the answer to our release: the peer still has an endpoint
    peer_released,  // the peer has no endpoint left, and we have
    closed,         // the peer has no such session any more, by no fault
    failed,
    last_receive,  // no more buffers of the shared receive queue go to the queue pair
    reset,         // the peer has done something that ends the queue pair
    queues_lost,   // with all their queue pairs
    tick,          // a quarter of the timeout has passed
  };

  Kind kind;
  std::uint64_t connection = 0;
  std::uint64_t queue_pair = 0;
  Error error = {};
  unsigned read_depth = 0;  // the peer's, with `ready`
  Queues* queues = nullptr;
  std::shared_ptr<QueuePair> made = {};
};

// Any thread may post.
class ConnectionEvents {
 public:
  // Sets `alert` with each event, so that an idle worker has one flag to look at.
  explicit ConnectionEvents(std::atomic<bool>& alert) : alert_(alert) {}

  Result<> open();

  // Readable while there are events.
  int fd() const { return signal_.get(); }
  bool empty() const { return !waiting_; }

  void post(ConnectionEvent event);
  std::vector<ConnectionEvent> take();

 private:
  std::atomic<bool>& alert_;
  std::atomic<bool> waiting_ = false;
  PrivateDescriptor signal_;
  std::mutex mutex_;
  std::vector<ConnectionEvent> events_;
};

}  // namespace skua::rc
