#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>

#include "md/registry/registry.h"
#include "tl/transfer/pool_budget.h"

namespace skua::transfer {

// The memory of the relay route: on one GPU, and registered, so that peers map it like any buffer.
class RelayPool {
 public:
  explicit RelayPool(md::Registry& registry) : registry_(registry) {}
  RelayPool(const RelayPool&) = delete;
  RelayPool& operator=(const RelayPool&) = delete;
  ~RelayPool() { close(); }

  // Makes the pool at first need. The error says why `user` cannot relay.
  Result<> open_for(const md::Allocation& user);

  std::uintptr_t address_of(std::size_t offset) const { return allocation_.base + offset; }
  std::uint64_t token() const { return token_; }
  PoolBudget& budget() { return *budget_; }

 private:
  Result<> allocate(const md::Allocation& user);
  void close();

  md::Registry& registry_;
  std::unique_ptr<md::Mapping> memory_;
  md::Allocation allocation_;
  md::Registration* registration_ = nullptr;
  std::uint64_t token_ = 0;
  std::uint64_t last_context_ = 0;  // that it was found to serve
  std::optional<PoolAllocator> allocator_;
  std::optional<PoolBudget> budget_;
  std::optional<Error> failure_;
  std::chrono::steady_clock::time_point next_try_;
};

}  // namespace skua::transfer
