#include "md/gpu/vendors.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <string_view>

#include "base/log.h"

namespace skua::md {
namespace {

constexpr std::size_t kMaxVendors = 4;

struct Driver {
  std::once_flag opened;
  // Never freed: UCX may release GPU resources from an exit handler.
  std::atomic<const Result<Runtime*>*> outcome;
};

std::array<const Vendor*, kMaxVendors> added;
std::array<Driver, kMaxVendors> drivers;
std::atomic<std::size_t> count;

std::size_t index_of(const Vendor& vendor) {
  const auto all = vendors();
  const auto same_name = [&](const Vendor* other) { return std::string_view(other->name) == vendor.name; };
  return std::ranges::find_if(all, same_name) - all.begin();
}

bool is_dormant(std::size_t index) {
  return drivers[index].outcome.load(std::memory_order_acquire) == nullptr &&
         added[index]->is_dormant != nullptr && added[index]->is_dormant();
}

const Result<Runtime*>& open_once(std::size_t index) {
  Driver& driver = drivers[index];
  if (const auto* outcome = driver.outcome.load(std::memory_order_acquire)) return *outcome;
  std::call_once(driver.opened, [&] {
    auto runtime = added[index]->open();
    if (!runtime) log::debug("{}: {}", added[index]->name, runtime.error().message);
    driver.outcome =
        runtime ? new Result<Runtime*>(runtime->release()) : new Result<Runtime*>(runtime.error());
  });
  return *driver.outcome;
}

}  // namespace

void add_vendor(const Vendor& vendor) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (index_of(vendor) < count || count == kMaxVendors) return;
  added[count] = &vendor;
  ++count;
}

std::span<const Vendor* const> vendors() { return {added.data(), count.load(std::memory_order_acquire)}; }

const Result<Runtime*>& runtime_of(const Vendor& vendor) { return open_once(index_of(vendor)); }

const Vendor& vendor_of(const Runtime& runtime) {
  std::size_t index = 0;
  for (; index + 1 < count; ++index) {
    const auto* outcome = drivers[index].outcome.load(std::memory_order_acquire);
    if (outcome != nullptr && *outcome && **outcome == &runtime) break;
  }
  return *added[index];
}

bool is_dormant(const Vendor& vendor) { return is_dormant(index_of(vendor)); }

bool has_gpu(const Vendor& vendor) { return is_dormant(vendor) || runtime_of(vendor); }

void flush_rdma_writes() {
  for (std::size_t index = 0; index < count; ++index) {
    const auto* outcome = drivers[index].outcome.load(std::memory_order_acquire);
    if (outcome != nullptr && *outcome) (**outcome)->flush_rdma_writes();
  }
}

bool any_gpu() {
  return std::ranges::any_of(vendors(), [](const Vendor* vendor) { return has_gpu(*vendor); });
}

std::optional<Allocation> classify(const void* address) {
  for (std::size_t index = 0; index < count; ++index) {
    if (is_dormant(index)) continue;
    const auto& runtime = open_once(index);
    if (!runtime) continue;
    if (auto allocation = (*runtime)->classify(address)) return allocation;
  }
  return std::nullopt;
}

}  // namespace skua::md
