#include "tl/rc/rail.h"

namespace skua::rc {
namespace {

constexpr std::size_t kMostNeighbours = 1024;
constexpr std::size_t kMostWaiting = 32;
constexpr std::chrono::seconds kHandleLifetime{30};  // a handle holds a MAC address, which may change

}  // namespace

Result<> Rail::start(Handlers handlers) {
  handlers_ = std::move(handlers);
  SKUA_TRY(datagrams_.open(*device_));
  address_ = {{port_.address()}, datagrams_.number()};
  device_->add_listener(*this);
  reader_ = std::make_unique<ucx::AsyncHandler>();
  return reader_->start(datagrams_.fd(), handlers_.on_datagram);
}

void Rail::stop() {
  reader_.reset();
  device_->remove_listener(*this);
}

void Rail::on_event(const ibv_async_event& event) {
  if (event.event_type == IBV_EVENT_DEVICE_FATAL || event.element.port_num == port_.number())
    handlers_.on_event(*this, event);
}

void Rail::send(const verbs::Path& path, std::uint32_t qp, const Handshake& handshake) {
  if (neighbours_.size() >= kMostNeighbours && !neighbours_.contains(path)) forget_neighbours();
  Neighbour& neighbour = neighbours_[path];
  if (neighbour.handle != nullptr) {
    datagrams_.send(neighbour.handle, qp, handshake);
    if (Clock::now() < neighbour.expiry) return;
  } else if (neighbour.waiting.size() < kMostWaiting) {
    neighbour.waiting.emplace_back(qp, handshake);
  }
  if (std::exchange(neighbour.resolving, true)) return;
  resolver_.run([this, path] { resolve(path); }, !neighbour.obstacle.empty());
}

void Rail::resolve(const verbs::Path& path) {
  verbs::Owned<ibv_ah> handle;
  auto vector = port_.address_vector(path);
  const Result<> made =
      vector ? adopt(handle, ibv_create_ah(device_->pd(), &*vector), "ibv_create_ah") : vector.error();

  const std::lock_guard lock(mutex_);
  Neighbour& neighbour = neighbours_[path];
  const auto waiting = std::move(neighbour.waiting);
  neighbour = {};
  if (!made) {
    neighbour.obstacle = made.error().message;
    return;
  }
  neighbour.handle = std::move(handle);
  neighbour.expiry = Clock::now() + kHandleLifetime;
  for (const auto& [qp, handshake] : waiting) datagrams_.send(neighbour.handle, qp, handshake);
}

std::string Rail::obstacle_on(const verbs::Path& path) const {
  const auto found = neighbours_.find(path);
  return found != neighbours_.end() ? found->second.obstacle : "";
}

void Rail::forget_neighbours() {
  std::erase_if(neighbours_, [](const auto& entry) { return !entry.second.resolving; });
}

}  // namespace skua::rc
