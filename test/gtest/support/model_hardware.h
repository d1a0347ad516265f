#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <vector>

#include "md/gpu/runtime.h"
#include "md/registry/idle_cache.h"
#include "md/registry/nic.h"

// A GPU and a NIC without threads or clocks: nothing happens until a test says so, in an order that it seeds.
namespace skua::test {

class ModelGpu final : public md::Runtime {
 public:
  // The process's one, which md::classify() knows.
  static ModelGpu& get();

  // At an address that the processor cannot touch; with `at`, where something has been freed.
  std::uintptr_t map(std::size_t length, md::MemoryKind kind = md::MemoryKind::device, std::uintptr_t at = 0);
  void unmap(std::uintptr_t address) { blocks_.erase(address); }

  // The memory behind a device or host address.
  std::byte* bytes_at(std::uintptr_t address, std::size_t length);

  // Carries out one of the copies that may run next.
  void run_one(std::mt19937_64& random);
  void reset();

  bool pinning_fails = false;
  int copies_until_failure = -1;
  std::uintptr_t broken_byte = 0;  // every copy that touches it fails
  bool is_full = false;
  std::size_t batches = 0;

  std::string driver_version() const override { return "model"; }
  std::span<const md::Device> devices() const override { return {&device_, 1}; }
  std::optional<md::Allocation> classify(const void* address) override;
  std::uint64_t allocation_id(const void* address) override;
  Result<void*> allocate(int device, md::MemoryKind kind, std::size_t length) override;
  Result<> free(void* address) override;
  Result<> prepare_for_rdma(const md::Allocation& /*allocation*/) override { return {}; }
  Result<std::unique_ptr<md::Dmabuf>> export_dmabuf(const md::Allocation& allocation, std::uintptr_t address,
                                                    std::size_t length) override;
  Result<std::unique_ptr<md::PinnedRange>> pin(const md::Allocation& user, void* host,
                                               std::size_t length) override;
  Result<std::unique_ptr<md::CopyQueue>> create_queue(const md::Allocation& user,
                                                      md::Direction direction) override;
  Result<std::unique_ptr<md::CopyQueue>> create_device_queue(const md::Allocation& destination,
                                                             const md::Allocation& source) override;
  Result<std::unique_ptr<md::Mapping>> allocate_shareable(const md::Allocation& user,
                                                          std::size_t length) override;
  Result<> copy(const md::Allocation& allocation, md::Direction direction, void* host, std::uintptr_t device,
                std::size_t length) override;

 private:
  class Queue;
  struct Block {
    md::Allocation allocation;
    std::vector<std::byte> bytes;
  };

  Block* block_at(std::uintptr_t address);

  md::Device device_{"model", "0000:01:00.0", true, true, false};
  std::map<std::uintptr_t, Block> blocks_;
  std::uintptr_t next_address_ = 0;
  std::uint64_t next_id_ = 1;
  std::vector<Queue*> queues_;
};

class ModelNic final : public md::Nic {
 public:
  struct Region {
    std::uintptr_t address;
    std::size_t length;
    std::uint64_t allocation;  // 0 on the host
  };

  // A registry's timer would call the models from another thread.
  static constexpr md::CacheLimits kNoTimer{.sweep_seconds = 0};

  md::NicAnswers answers() const override { return {"model0", true}; }
  Result<std::unique_ptr<md::NicMemory>> register_pointer(std::uintptr_t address, std::size_t length,
                                                          std::uint64_t rights) override;
  Result<std::unique_ptr<md::NicMemory>> register_dmabuf(const md::Dmabuf& dmabuf, std::uintptr_t address,
                                                         std::size_t length, std::uint64_t rights) override;

  // Whether `key` covers the range, and the memory that lies there now.
  bool reaches(std::uint32_t key, std::uintptr_t address, std::size_t length) const;

  std::map<std::uint32_t, Region> regions;
  std::size_t bar_bytes = SIZE_MAX;
  bool takes_dmabuf = true;
  bool has_peermem = false;
  bool takes_host = true;
  std::function<void()> while_registering;
  std::atomic<int> deregistrations = 0;

 private:
  Result<std::unique_ptr<md::NicMemory>> add(std::uintptr_t address, std::size_t length);

  std::uint32_t next_key_ = 1;
};

}  // namespace skua::test
