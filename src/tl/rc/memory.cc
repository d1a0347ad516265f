#include "tl/rc/memory.h"

#include <sys/mman.h>
#include <uct/api/uct.h>
#include <unistd.h>

#include "md/gpu/vendors.h"
#include "tl/rc/device.h"

namespace skua::rc {
namespace {

std::optional<md::Allocation> gpu_memory_at(std::uintptr_t address) {
  return md::classify(reinterpret_cast<const void*>(address));
}

}  // namespace

Result<Keys> Region::keys_on(Device& device, unsigned access, const md::Dmabuf* dmabuf) {
  const std::lock_guard lock(mutex_);
  if (revoked_) return fail(UCS_ERR_NO_ELEM, "the memory is no longer registered");
  for (const Registration& known : registrations_) {
    if (known.device.get() == &device && known.keys.access == access) return known.keys;
  }
  auto region = register_with(device, access, dmabuf);
  SKUA_TRY(region);
  const Keys keys{(*region)->lkey, (*region)->rkey, address_, length_, access};
  registrations_.push_back({device.shared_from_this(), std::move(*region), keys});
  if (&device == &home_) home_.regions().add(keys, shared_from_this());
  return keys;
}

Result<verbs::Owned<ibv_mr>> Region::register_with(Device& device, unsigned access,
                                                   const md::Dmabuf* dmabuf) const {
  if (!is_dmabuf_) return device.register_pointer(address_, length_, access);
  const auto allocation = gpu_memory_at(address_);
  if (!allocation) return fail(UCS_ERR_NO_ELEM, "the memory has been freed");
  // Peers flush their writes only if the home device made them.
  if (home_.has_data_direct_to(*allocation)) {
    if (auto region = device.register_data_direct(*allocation, address_, length_, access)) return region;
  }
  if (dmabuf != nullptr) return device.register_dmabuf(dmabuf->fd, dmabuf->offset, address_, length_, access);
  const auto exported = allocation->runtime->export_dmabuf(*allocation, address_, length_);
  SKUA_TRY(exported);
  return device.register_dmabuf((*exported)->fd, (*exported)->offset, address_, length_, access);
}

void Region::revoke() {
  // A thread of the parent may have held the locks.
  if (mark_.inherited()) return;
  const std::lock_guard lock(mutex_);
  revoked_ = true;
  for (const Registration& registration : registrations_) {
    if (registration.device.get() == &home_) home_.regions().remove(registration.keys);
  }
  registrations_.clear();
}

void RegionTable::add(const Keys& keys, std::shared_ptr<Region> region) {
  const std::lock_guard lock(mutex_);
  by_remote_key_[keys.remote] = by_local_key_[keys.local] = {std::move(region), keys.access};
}

void RegionTable::remove(const Keys& keys) {
  const std::lock_guard lock(mutex_);
  by_local_key_.erase(keys.local);
  by_remote_key_.erase(keys.remote);
}

Result<Keys> RegionTable::translate_local(std::uint32_t key, Device& device, unsigned more) {
  return translate(by_local_key_, key, device, more);
}

Result<Keys> RegionTable::translate_remote(std::uint32_t key, Device& device) {
  return translate(by_remote_key_, key, device, 0);
}

Result<Keys> RegionTable::translate(const Map& map, std::uint32_t key, Device& device, unsigned more) {
  std::unique_lock lock(mutex_);
  const auto found = map.find(key);
  if (found == map.end()) return fail(UCS_ERR_NO_ELEM, "the memory is no longer registered");
  const Entry entry = found->second;
  lock.unlock();
  return entry.region->keys_on(device, entry.access | more);
}

Result<std::unique_ptr<RegisteredMemory>> RegisteredMemory::make(Device& device, std::uintptr_t address,
                                                                 std::size_t length, unsigned access,
                                                                 const md::Dmabuf* dmabuf) {
  auto memory = std::make_unique<RegisteredMemory>(
      std::make_shared<Region>(device, address, length, dmabuf != nullptr));
  const auto keys = memory->region_->keys_on(device, access, dmabuf);
  SKUA_TRY(keys);
  memory->local_key = keys->local;
  memory->remote_key = keys->remote;
  return memory;
}

Result<> PinnedMemory::open(Device& device, std::size_t size, unsigned access) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  size = (size + page - 1) / page * page;
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return system_failure("mmap", errno);
  pages_ = {static_cast<std::byte*>(pages), Unmap{size}};
  auto registered = RegisteredMemory::make(device, address(), size, access);
  if (!registered) return pinning(size, registered.error());
  registered_ = std::move(*registered);
  return {};
}

void PinnedMemory::Unmap::operator()(std::byte* pages) const { munmap(pages, size); }

Result<> pinning(std::size_t bytes, Result<> outcome) {
  if (outcome || (outcome.error().system_error != ENOMEM && outcome.error().system_error != EPERM))
    return outcome;
  Error error = outcome.error();
  if (const auto reason = md::explain_memlock(bytes)) {
    error.message += fmt::format(": {} [{}] Fix: {}", reason->text, reason->code, reason->fix);
  }
  return error;
}

md::NicAnswers Nic::answers() const { return {device_->name(), device_->imports_dmabuf()}; }

Result<std::unique_ptr<md::NicMemory>> Nic::register_pointer(std::uintptr_t address, std::size_t length,
                                                             std::uint64_t rights) {
  return add(address, length, rights, nullptr);
}

Result<std::unique_ptr<md::NicMemory>> Nic::register_dmabuf(const md::Dmabuf& dmabuf, std::uintptr_t address,
                                                            std::size_t length, std::uint64_t rights) {
  return add(address, length, rights, &dmabuf);
}

Result<std::unique_ptr<md::NicMemory>> Nic::add(std::uintptr_t address, std::size_t length,
                                                std::uint64_t rights, const md::Dmabuf* dmabuf) const {
  constexpr std::pair<std::uint64_t, unsigned> kAccess[] = {
      {UCT_MD_MEM_ACCESS_LOCAL_WRITE, IBV_ACCESS_LOCAL_WRITE},
      {UCT_MD_MEM_ACCESS_REMOTE_GET, IBV_ACCESS_REMOTE_READ},
      {UCT_MD_MEM_ACCESS_REMOTE_PUT, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE}};
  const auto gpu = gpu_memory_at(address);
  const bool gpu_needs_flush = gpu && gpu->runtime->devices()[gpu->device].rdma_writes_need_flush;
  if (gpu_needs_flush) gpu_writes_need_flush = true;
  // Only a strictly ordered write to the same GPU would push relaxed ones into it, and a peer has no key for
  // one.
  const bool is_strict = gpu_needs_flush || (gpu && dmabuf != nullptr && device_->has_data_direct_to(*gpu));
  unsigned access = device_->relaxed_ordering() && !is_strict ? IBV_ACCESS_RELAXED_ORDERING : 0;
  for (const auto& [right, flags] : kAccess) access |= (rights & right) != 0 ? flags : 0;
  auto memory = RegisteredMemory::make(*device_, address, length, access, dmabuf);
  SKUA_TRY(memory);
  (*memory)->needs_flush = is_strict;
  return std::unique_ptr<md::NicMemory>(std::move(*memory));
}

}  // namespace skua::rc
