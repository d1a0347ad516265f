#include "tl/copy/peer_census.h"

#include <unistd.h>

#include <chrono>
#include <cstring>
#include <map>
#include <mutex>

#include "md/gpu/vendors.h"

namespace skua::tl::copy {
namespace {

// Peers see this address too, and must not take it for their own.
std::uint64_t unique_id(const void* owner) {
  constexpr std::uint64_t kOdd = 0x9e3779b97f4a7c15;
  const std::uint64_t now = std::chrono::system_clock::now().time_since_epoch().count();
  return ((now * kOdd) ^ getpid()) * kOdd ^ reinterpret_cast<std::uintptr_t>(owner);
}

}  // namespace

std::optional<std::uint64_t> id_in(const ucx::PeerAddress& peer) {
  std::uint64_t id = 0;
  if (peer.interface == nullptr || peer.interface_length.value_or(sizeof id) < sizeof id) return {};
  std::memcpy(&id, peer.interface, sizeof id);
  return id;
}

std::shared_ptr<PeerCensus> PeerCensus::of(uct_worker_h worker) {
  static std::mutex mutex;
  static auto& all = *new std::map<uct_worker_h, std::weak_ptr<PeerCensus>>;  // outlives every exit handler
  const std::lock_guard lock(mutex);
  std::erase_if(all, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<PeerCensus> census = all[worker].lock();
  if (census == nullptr) all[worker] = census = std::make_shared<PeerCensus>();
  return census;
}

PeerCensus::PeerCensus() : id_(unique_id(this)) {}

void PeerCensus::on_self_entry(const ucx::PeerAddress& peer) {
  // With UCX_SELF_NUM_DEVICES an address has several, one behind the other.
  constexpr std::uintptr_t kLongestEntry = 64;
  const auto entry = reinterpret_cast<std::uintptr_t>(peer.interface);
  const std::uintptr_t previous = last_self_entry_.exchange(entry);
  if (entry > previous && entry - previous <= kLongestEntry) return;
  if (const auto id = id_in(peer)) peers_.add(*id);
}

// A new worker connects to its own copy interfaces, by addresses that hold nothing else.
void PeerCensus::on_copy_entry(std::uint64_t id) {
  if (id != id_ || peers_.total() != 0) with_skua_.add(id);
}

// A worker that lacks a vendor's transport would miss the peers that have only that one.
bool PeerCensus::has_stock_peer() const {
  return copy_interfaces_ == md::vendors().size() && peers_.total() > with_skua_.total();
}

}  // namespace skua::tl::copy
