#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "base/verbs/handles.h"
#include "md/registry/nic.h"

namespace skua::rc {

class Device;

// A registration, as work requests name it.
struct Keys {
  std::uint32_t local = 0;
  std::uint32_t remote = 0;
  std::uintptr_t address = 0;
  std::size_t length = 0;
  unsigned access = 0;  // IBV_ACCESS_* flags

  bool admits(std::uint64_t start, std::size_t bytes, unsigned right) const {
    return (access & right) == right && start >= address && bytes <= length &&
           start - address <= length - bytes;
  }
};

// A range that is registered with its home device. It is registered again where a connection needs that: with
// another device once the home rail is lost, or with a further right. Any thread may call.
class Region : public std::enable_shared_from_this<Region> {
 public:
  Region(Device& home, std::uintptr_t address, std::size_t length, bool is_dmabuf)
      : home_(home), address_(address), length_(length), is_dmabuf_(is_dmabuf) {}

  // `dmabuf` saves an export.
  Result<Keys> keys_on(Device& device, unsigned access, const md::Dmabuf* dmabuf = nullptr);

  // No NIC reaches the range afterwards.
  void revoke();

 private:
  struct Registration {
    std::shared_ptr<Device> device;
    verbs::Owned<ibv_mr> region;
    Keys keys;
  };

  Result<verbs::Owned<ibv_mr>> register_with(Device& device, unsigned access, const md::Dmabuf* dmabuf) const;

  Device& home_;
  const std::uintptr_t address_;
  const std::size_t length_;
  const bool is_dmabuf_;
  ProcessMark mark_;
  std::mutex mutex_;
  bool revoked_ = false;
  std::vector<Registration> registrations_;
};

// The regions of one home device, by their keys there. Any thread may call.
class RegionTable {
 public:
  void add(const Keys& keys, std::shared_ptr<Region> region);
  void remove(const Keys& keys);

  // The same range on `device`, with the same rights and `more`. UCS_ERR_NO_ELEM for a key that is not live.
  Result<Keys> translate_local(std::uint32_t key, Device& device, unsigned more = 0);
  Result<Keys> translate_remote(std::uint32_t key, Device& device);

 private:
  struct Entry {
    std::shared_ptr<Region> region;
    unsigned access = 0;
  };
  using Map = std::unordered_map<std::uint32_t, Entry>;

  Result<Keys> translate(const Map& map, std::uint32_t key, Device& device, unsigned more);

  std::mutex mutex_;
  Map by_local_key_;
  Map by_remote_key_;
};

// Keeps a range registered.
class RegisteredMemory final : public md::NicMemory {
 public:
  static Result<std::unique_ptr<RegisteredMemory>> make(Device& device, std::uintptr_t address,
                                                        std::size_t length, unsigned access,
                                                        const md::Dmabuf* dmabuf = nullptr);
  explicit RegisteredMemory(std::shared_ptr<Region> region) : region_(std::move(region)) {}
  RegisteredMemory(const RegisteredMemory&) = delete;
  RegisteredMemory& operator=(const RegisteredMemory&) = delete;
  ~RegisteredMemory() override { region_->revoke(); }

 private:
  std::shared_ptr<Region> region_;
};

// Zeroed pages of our own, registered with a NIC.
class PinnedMemory {
 public:
  // Only once.
  Result<> open(Device& device, std::size_t size, unsigned access);

  std::byte* data() const { return pages_.get(); }
  std::size_t size() const { return pages_.get_deleter().size; }
  std::uintptr_t address() const { return reinterpret_cast<std::uintptr_t>(data()); }
  std::uint32_t local_key() const { return registered_->local_key; }
  std::uint32_t remote_key() const { return registered_->remote_key; }

 private:
  struct Unmap {
    void operator()(std::byte* pages) const;
    std::size_t size;
  };

  std::unique_ptr<std::byte, Unmap> pages_;
  std::unique_ptr<RegisteredMemory> registered_;
};

// `outcome`, which names the memlock limit where that may have kept `bytes` from being pinned.
Result<> pinning(std::size_t bytes, Result<> outcome);

// Whether any NIC of this process can write to a GPU that needs a flush before its kernels see that.
inline std::atomic<bool> gpu_writes_need_flush = false;

// A device, as the registry uses it.
class Nic final : public md::Nic {
 public:
  explicit Nic(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  md::NicAnswers answers() const override;
  Result<std::unique_ptr<md::NicMemory>> register_pointer(std::uintptr_t address, std::size_t length,
                                                          std::uint64_t rights) override;
  Result<std::unique_ptr<md::NicMemory>> register_dmabuf(const md::Dmabuf& dmabuf, std::uintptr_t address,
                                                         std::size_t length, std::uint64_t rights) override;

  Device& device() const { return *device_; }

 private:
  Result<std::unique_ptr<md::NicMemory>> add(std::uintptr_t address, std::size_t length, std::uint64_t rights,
                                             const md::Dmabuf* dmabuf) const;

  std::shared_ptr<Device> device_;
};

}  // namespace skua::rc
