#pragma once

#include <deque>
#include <random>
#include <stdexcept>
#include <vector>

#include "gtest/support/model_hardware.h"
#include "tl/transfer/engine.h"

namespace skua::test {

// A worker: its registry, its pool and its engine. Without a NIC, the pool is shared with its peers.
struct ModelNode {
  ModelNode(ModelNic* nic, const Settings& settings, std::size_t pool_bytes, std::size_t fragment)
      : pool{*transfer::HostPool::create(pool_bytes)},
        registry(settings, nic, ModelNic::kNoTimer),
        engine(registry, counters, {[this] { return Result(pool); }, nic == nullptr, fragment}) {
    if (nic == nullptr) return;
    const auto address = reinterpret_cast<std::uintptr_t>(pool.pool->at(0));
    registered = std::move(*nic->register_pointer(address, pool.pool->bytes().size(), 0));
    pool.origin = {address, registered->remote_key};
    pool.local_key = registered->local_key;
  }

  std::unique_ptr<md::NicMemory> registered;
  transfer::WirePool pool;
  md::Registry registry;
  Counters counters;
  transfer::Engine engine;
  bool stalled = false;
};

// Messages arrive in order, and reads and writes finish in any.
class ModelLink final : public transfer::Link {
 public:
  ModelLink(ModelNode& own, ModelNic* nic, std::size_t depth) : node(own), nic_(nic), depth_(depth) {}
  ~ModelLink() override { node.engine.abandon(*this, UCS_ERR_CANCELED); }

  bool send(std::span<const std::byte> message) override {
    if (messages_.size() == depth_) return false;
    messages_.emplace_back(message.begin(), message.end());
    return true;
  }
  transfer::LocalPeer* local_peer() override {
    if (nic_ != nullptr) return nullptr;
    if (!peer_) peer_ = {other->node.pool.pool, *other->node.registry.directory(), true};
    return &*peer_;
  }
  transfer::RemoteBuffer to(std::uint64_t address, md::RemoteKey key) {
    return {*this, origin, address, key};
  }
  bool read(transfer::WireAddress local, transfer::WireAddress remote, std::size_t length,
            transfer::Fragment& ticket) override {
    return post({remote, local, length, &ticket});
  }
  bool write(transfer::WireAddress local, transfer::WireAddress remote, std::size_t length, bool /*flush*/,
             transfer::Fragment& ticket) override {
    return post({local, remote, length, &ticket});
  }
  void take_error_notice(const Error& error) override { notices.push_back(error.message); }

  void deliver_one() {
    if (messages_.empty() || other->node.stalled) return;
    const Result<> taken = other->node.engine.receive(*other, messages_.front());
    if (!taken) throw std::logic_error(taken.error().message);
    messages_.pop_front();
  }

  void move_one(std::uint64_t choice) {
    if (moves_.empty() || moves_nothing) return;
    std::swap(moves_[choice % moves_.size()], moves_.back());
    const Move move = moves_.back();
    moves_.pop_back();
    std::copy_n(reach(move.from, move.length), move.length, reach(move.to, move.length));
    node.engine.moved(*move.ticket);
  }

  ModelNode& node;
  ModelLink* other = nullptr;
  transfer::Origin origin;
  bool moves_nothing = false;  // the peer's NIC has stopped answering
  std::vector<std::string> notices;

 private:
  struct Move {
    transfer::WireAddress from;
    transfer::WireAddress to;
    std::size_t length;
    transfer::Fragment* ticket;
  };

  bool post(const Move& move) {
    if (moves_.size() == depth_) return false;
    moves_.push_back(move);
    return true;
  }
  std::byte* reach(transfer::WireAddress at, std::size_t length) const {
    if (!nic_->reaches(at.key, at.address, length)) throw std::logic_error("the NIC was given a wrong key");
    return ModelGpu::get().bytes_at(at.address, length);
  }

  ModelNic* nic_;
  std::size_t depth_;
  std::optional<transfer::LocalPeer> peer_;
  std::deque<std::vector<std::byte>> messages_;
  std::vector<Move> moves_;
};

class ModelNetwork {
 public:
  // `route` is dmabuf for a NIC, or the first that GPU buffers try within a host.
  ModelNetwork(Route route, std::uint64_t seed)
      : random(seed), nic_(route == Route::dmabuf ? &the_nic_ : nullptr) {
    settings.routes = {route, Route::staged};
    settings.relay_bytes = std::size_t{1} << 20;
  }
  ~ModelNetwork() {
    links_.clear();
    nodes_.clear();
    ModelGpu::get().reset();
  }

  ModelNode& add_node(std::size_t pool_bytes, std::size_t fragment = 0) {
    return nodes_.emplace_back(nic_, settings, pool_bytes, fragment);
  }

  // `depth` messages, and as many reads and writes, fit on the wire.
  ModelLink& connect(ModelNode& from, ModelNode& to, std::size_t depth = 1000) {
    ModelLink& near = links_.emplace_back(from, nic_, depth);
    near.other = &links_.emplace_back(to, nic_, depth);
    near.other->other = &near;
    return near;
  }

  // Lets one thing happen.
  void step() {
    ModelLink& link = links_[random() % links_.size()];
    switch (random() % 4) {
      case 0:
        return link.deliver_one();
      case 1:
        return link.move_one(random());
      case 2:
        return ModelGpu::get().run_one(random);
      default:
        if (!link.node.stalled && link.node.engine.has_work()) link.node.engine.progress();
    }
  }

  template <class Condition>
  bool run_until(Condition reached, std::size_t most_steps = 2'000'000) {
    for (; most_steps > 0 && !reached(); --most_steps) step();
    return reached();
  }

  std::mt19937_64 random;
  Settings settings;

 private:
  ModelNic the_nic_;
  ModelNic* nic_;
  std::deque<ModelNode> nodes_;
  std::deque<ModelLink> links_;
};

}  // namespace skua::test
