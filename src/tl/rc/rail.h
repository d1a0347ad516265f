#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "tl/rc/datagrams.h"
#include "tl/rc/resolver.h"

namespace skua::rc {

// One port of a worker, with its queue pair for handshakes and the address handles that it has made. Callers
// hold the connection manager's mutex, except for the const methods.
class Rail final : EventListener {
 public:
  // These run on UCX's asynchronous thread, and take the mutex themselves.
  struct Handlers {
    std::function<void()> on_datagram;
    std::function<void(Rail&, const ibv_async_event&)> on_event;
  };

  Rail(Device& device, verbs::Port port, std::mutex& mutex, Resolver& resolver)
      : device_(device.shared_from_this()), port_(std::move(port)), mutex_(mutex), resolver_(resolver) {}
  Rail(const Rail&) = delete;
  Rail& operator=(const Rail&) = delete;
  ~Rail() { stop(); }

  // Both without the mutex. No handler runs after stop().
  Result<> start(Handlers handlers);
  void stop();

  Device& device() const { return *device_; }
  const verbs::Port& port() const { return port_; }
  const RailAddress& address() const { return address_; }
  Datagrams& datagrams() { return datagrams_; }

  // The handshake waits while its path is being resolved, and is lost if that fails.
  void send(const verbs::Path& path, std::uint32_t qp, const Handshake& handshake);

  // Why `path` could not be resolved at the last try; empty if it could.
  std::string obstacle_on(const verbs::Path& path) const;

  // After a change of the port's state or addresses.
  void forget_neighbours();

  std::atomic<bool> is_down = false;

 private:
  using Clock = std::chrono::steady_clock;

  struct Neighbour {
    std::shared_ptr<ibv_ah> handle;
    Clock::time_point expiry;
    bool resolving = false;
    std::string obstacle;
    std::vector<std::pair<std::uint32_t, Handshake>> waiting;
  };

  void on_event(const ibv_async_event& event) override;
  void resolve(const verbs::Path& path);

  const std::shared_ptr<Device> device_;
  const verbs::Port port_;
  std::mutex& mutex_;
  Resolver& resolver_;
  RailAddress address_;
  Datagrams datagrams_{port_};
  std::map<verbs::Path, Neighbour> neighbours_;  // one for each of the peers' ports, whatever their ranks
  Handlers handlers_;
  std::unique_ptr<ucx::AsyncHandler> reader_;
};

}  // namespace skua::rc
