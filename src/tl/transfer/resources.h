#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <vector>

#include "base/counters.h"
#include "md/registry/registry.h"
#include "tl/transfer/link.h"

namespace skua::transfer {

inline constexpr std::size_t kMaxBuffered = 16384;

// A host pool as one wire reaches it.
struct WirePool {
  WireAddress for_peer(std::size_t offset) const { return {origin.address + offset, origin.key}; }
  WireAddress for_wire(std::size_t offset) const { return {origin.address + offset, local_key}; }

  std::shared_ptr<HostPool> pool;
  WireAddress origin = {};  // its first byte
  std::uint32_t local_key = 0;
};

struct PoolSource {
  // Called at first need, and again after a failure.
  std::function<Result<WirePool>()> open;

  // The wire stays within the host, and peers copy to and from the pool themselves.
  bool shared = false;

  // Never more than an eighth of what a role may use, unless it is set.
  std::size_t largest_fragment = 0;
};

bool send_message(Link& link, const Message& message, int fd = -1);

// What the two roles of an engine share.
class Resources {
 public:
  Resources(md::Registry& domain_registry, Counters& counts, PoolSource source)
      : registry(domain_registry), counters(counts), source_(std::move(source)) {}

  bool is_local() const { return source_.shared; }
  Result<> open_host_pool();
  const WirePool& host() const { return host_; }
  std::size_t largest_fragment() const { return source_.largest_fragment; }

  // Each ends in Role::copied(). `user` is the allocation of the fragment's buffer, and outlives the copy.
  void copy_with_host(Fragment& fragment, const md::Allocation& user, HostPool& pool, std::size_t offset);
  Result<> copy_within_gpus(Fragment& fragment, const md::Allocation& user, std::uintptr_t other_end);

  // Links take turns at starting and posting fragments.
  void schedule(Link& link);
  void enqueue(Fragment& fragment);

  // Tells the peer of a failure that is not its user's fault.
  void notify_peer(Link& link, const Error& error);
  static void send_error_notice(Link& link);

  // Logs `message` once, and counts it.
  void announce_downgrade(const std::string& message);

  md::Registry& registry;
  Counters& counters;
  md::CopyScheduler copies;
  std::vector<Link*> scheduled;

 private:
  PoolSource source_;
  WirePool host_;
};

}  // namespace skua::transfer
