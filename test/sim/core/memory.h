#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "sim/core/state.h"

// Device addresses lie in a range that the CPU cannot touch. The bytes behind them lie in a memory file.
namespace skua::sim {

constexpr std::size_t kMemorySize = std::size_t{16} << 30;  // of all GPUs together
constexpr std::size_t kLargePage = std::size_t{2} << 20;

std::size_t page_size();
inline std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }

enum class Vendor : std::uint8_t { cuda, rocm };

// Physical memory. It lasts while a mapping, a copy, a dma-buf or a registration refers to it.
struct Pages {
  virtual ~Pages() = default;

  std::byte* bytes = nullptr;
  std::size_t length = 0;
  int file = -1;  // for device memory only
  std::size_t file_offset = 0;
  std::uint64_t serial = 0;  // once they have been exported
};

// What a driver does when it starts. False if the system has no room or no descriptor.
bool open_device_memory();

// Each returns null or 0 when memory runs out.
std::shared_ptr<Pages> allocate_device_pages(std::size_t length);
std::shared_ptr<Pages> allocate_host_pages(std::size_t length);
std::shared_ptr<Pages> borrow_host_pages(void* start, std::size_t length);
// The lowest free range, so that freed addresses come back.
std::uintptr_t reserve_addresses(std::size_t length, std::size_t alignment);
void release_addresses(std::uintptr_t start);
bool is_device_address(std::uintptr_t address);
std::size_t free_device_memory();

enum class Kind : std::uint8_t { device, vmm, pool, managed, host, registered };

// A range of addresses that a driver knows.
struct Region {
  Region(Vendor vendor, Kind kind, int gpu);
  virtual ~Region() = default;

  bool on_host() const { return kind == Kind::host || kind == Kind::registered; }
  std::uintptr_t end() const { return base + length; }

  const Vendor vendor;
  const Kind kind;
  const int gpu;
  const std::uint64_t id;  // never reused
  std::uintptr_t base = 0;
  std::size_t length = 0;
  std::shared_ptr<Pages> pages;
  std::size_t offset = 0;  // of `base` in `pages`
  bool accessible = true;
  bool rdma_capable = false;
  bool released = false;
};

void add_region(std::shared_ptr<Region> region);
void remove_region(Region& region);
// Without a vendor, either's.
std::shared_ptr<Region> find_region(std::optional<Vendor> vendor, std::uintptr_t address);
const std::map<std::uintptr_t, std::shared_ptr<Region>>& regions_of(Vendor vendor);
bool overlaps_region(Vendor vendor, std::uintptr_t address, std::size_t length);

struct Extent {
  std::shared_ptr<Region> region;
  std::size_t offset;  // in its pages
  std::size_t length;

  std::byte* bytes() const { return region->pages->bytes + offset; }
};
using Extents = std::vector<Extent>;

// The memory behind a range, or nothing unless it lies in one allocation or in adjacent VMM chunks.
// With `whole_pages`, an allocation reaches to the edges of its first and last page.
Extents resolve(std::optional<Vendor> vendor, std::uintptr_t address, std::size_t length,
                bool whole_pages = false);

// Pageable memory, which no driver knows, in the same form.
Extents pageable(Vendor vendor, std::uintptr_t address, std::size_t length);
Extents snapshot(Vendor vendor, const Extents& of);

}  // namespace skua::sim
