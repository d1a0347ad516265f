#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "base/ucx/interface.h"
#include "md/gpu/runtime.h"

namespace skua::tl::copy {

// Where UCX's own transport would do the copies, stock UCX is commonly built without that vendor.
inline bool stock_may_lack(const md::Vendor& vendor) { return !vendor.outranks_stock; }

// Tells whether a UCP worker has connected to a peer without skua. UCP shows a transport only its namesakes
// in a peer's address. So this counts the addresses with an entry of "self", which every UCX has, against
// those with an entry of a copy transport. An address with neither, such as a network-only one, counts for
// nothing. UCP reads one address at a time, and asks about each several times.
class PeerCensus {
 public:
  // Shared by the interfaces of that worker.
  static std::shared_ptr<PeerCensus> of(uct_worker_h worker);

  PeerCensus();

  // The address of each of the worker's copy interfaces.
  std::uint64_t id() const { return id_; }

  void on_copy_interface() { ++copy_interfaces_; }
  void on_self_entry(const ucx::PeerAddress& peer);
  void on_copy_entry(std::uint64_t id);

  bool has_stock_peer() const;

 private:
  class Count {
   public:
    void add(std::uint64_t id) { total_ += last_.exchange(id) != id; }
    std::uint64_t total() const { return total_; }

   private:
    std::atomic<std::uint64_t> last_ = 0;
    std::atomic<std::uint64_t> total_ = 0;
  };

  std::uint64_t id_;
  std::atomic<std::size_t> copy_interfaces_ = 0;
  std::atomic<std::uintptr_t> last_self_entry_ = 0;
  Count peers_;
  Count with_skua_;
};

// The 64 bits that the transports "self", skua_cuda and skua_rocm have for an address.
std::optional<std::uint64_t> id_in(const ucx::PeerAddress& peer);

}  // namespace skua::tl::copy
