#include "sim/core/memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "sim/core/dmabuf.h"
#include "sim/core/sharing.h"

namespace skua::sim {
namespace {

// Hands out the lowest free part of a range.
class FirstFit {
 public:
  FirstFit(std::uintptr_t start, std::size_t length) : free_{{start, length}} {}

  std::optional<std::uintptr_t> take(std::size_t length, std::size_t alignment) {
    for (auto [start, room] : free_) {
      const std::uintptr_t at = round_up(start, alignment);
      if (at + length > start + room) continue;
      free_.erase(start);
      if (at > start) free_[start] = at - start;
      if (at + length < start + room) free_[at + length] = start + room - at - length;
      taken_[at] = length;
      used += length;
      return at;
    }
    return std::nullopt;
  }

  void give_back(std::uintptr_t start) {
    std::size_t length = taken_.extract(start).mapped();
    used -= length;
    if (const auto next = free_.extract(start + length)) length += next.mapped();
    auto before = free_.lower_bound(start);
    if (before != free_.begin() && (--before, before->first + before->second == start)) {
      before->second += length;
    } else {
      free_[start] = length;
    }
  }

  std::size_t used = 0;

 private:
  std::map<std::uintptr_t, std::size_t> free_;
  std::map<std::uintptr_t, std::size_t> taken_;
};

struct MemoryFile {
  int fd;
  std::byte* bytes;
  int owner = fork_depth();
  FirstFit offsets{0, kMemorySize};
  std::map<std::size_t, std::size_t> awaiting_importers{};  // freed here, and perhaps mapped elsewhere

  void release(std::size_t offset, std::size_t length) {
    fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, length);
    offsets.give_back(offset);
  }

  void reclaim() {
    std::erase_if(awaiting_importers, [this](const auto& range) {
      const bool unused = !is_imported(fd, range.first, range.second);
      if (unused) release(range.first, range.second);
      return unused;
    });
  }
};

struct Memory {
  MemoryFile* file = nullptr;
  std::vector<MemoryFile*> inherited_files;
  std::uintptr_t first_address = 0;
  std::optional<FirstFit> addresses;
  std::array<std::map<std::uintptr_t, std::shared_ptr<Region>>, 2> regions;
  std::uint64_t last_id = 0;
};

Memory& memory() { return immortal<Memory>(); }

auto& table_of(Vendor vendor) { return memory().regions[static_cast<int>(vendor)]; }

struct DevicePages : Pages {
  ~DevicePages() override {
    if (source->owner != fork_depth()) return;
    if (serial == 0) {
      source->release(file_offset, length);
      return;
    }
    withdraw_name(*this);
    source->awaiting_importers[file_offset] = length;
    source->reclaim();
  }

  MemoryFile* source = nullptr;
};

struct HostPages : Pages {
  ~HostPages() override { munmap(bytes, length); }
};

struct HeapPages : Pages {
  std::vector<std::byte> storage;
};

void* map(std::size_t length, int protection, int flags, int fd) {
  void* start = mmap(nullptr, length, protection, flags, fd, 0);
  return start == MAP_FAILED ? nullptr : start;
}

// The region that starts last at or before `address`.
std::shared_ptr<Region> region_before(Vendor vendor, std::uintptr_t address) {
  const auto after = table_of(vendor).upper_bound(address);
  return after == table_of(vendor).begin() ? nullptr : std::prev(after)->second;
}

std::shared_ptr<Region> region_on_page(std::optional<Vendor> vendor, std::uintptr_t address) {
  for (const Vendor owner : {Vendor::cuda, Vendor::rocm}) {
    if (vendor && vendor != owner) continue;
    auto region = region_before(owner, address | (page_size() - 1));
    if (region && address < round_up(region->end(), page_size())) return region;
  }
  return nullptr;
}

Extents unlisted(Vendor vendor, std::shared_ptr<Pages> pages) {
  auto region = std::make_shared<Region>(vendor, Kind::host, 0);
  region->pages = std::move(pages);
  return {{region, 0, region->pages->length}};
}

}  // namespace

std::size_t page_size() { return getpagesize(); }

bool open_device_memory() {
  Memory& all = memory();
  if (!all.addresses) {
    void* start = map(kMemorySize, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1);
    if (start == nullptr) return false;
    all.first_address = reinterpret_cast<std::uintptr_t>(start);
    const std::uintptr_t aligned = round_up(all.first_address, kLargePage);
    all.addresses.emplace(aligned, kMemorySize - kLargePage);
  }
  if (all.file != nullptr && all.file->owner == fork_depth()) return true;

  // udmabuf takes only files that cannot shrink.
  const int fd = memfd_create("skua-sim-gpu", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  const bool sized = fd >= 0 && ftruncate(fd, kMemorySize) == 0 && fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK) == 0;
  void* bytes = sized ? map(kMemorySize, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd) : nullptr;
  if (bytes == nullptr) {
    close(fd);
    return false;
  }
  madvise(bytes, kMemorySize, MADV_DONTDUMP);
  if (all.file != nullptr) all.inherited_files.push_back(all.file);
  all.file = new MemoryFile{fd, static_cast<std::byte*>(bytes)};
  return true;
}

std::shared_ptr<Pages> allocate_device_pages(std::size_t length) {
  if (length > free_device_memory()) return nullptr;
  MemoryFile& file = *memory().file;
  length = round_up(length, page_size());
  const auto offset = file.offsets.take(length, page_size());
  if (!offset) return nullptr;
  auto pages = std::make_shared<DevicePages>();
  pages->source = &file;
  pages->bytes = file.bytes + *offset;
  pages->length = length;
  pages->file = file.fd;
  pages->file_offset = *offset;
  return pages;
}

std::shared_ptr<Pages> allocate_host_pages(std::size_t length) {
  if (length > kMemorySize) return nullptr;
  void* start = map(length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
  if (start == nullptr) return nullptr;
  auto pages = std::make_shared<HostPages>();
  pages->bytes = static_cast<std::byte*>(start);
  pages->length = length;
  return pages;
}

std::shared_ptr<Pages> borrow_host_pages(void* start, std::size_t length) {
  auto pages = std::make_shared<Pages>();
  pages->bytes = static_cast<std::byte*>(start);
  pages->length = length;
  return pages;
}

std::uintptr_t reserve_addresses(std::size_t length, std::size_t alignment) {
  if (length > kMemorySize || alignment > kMemorySize) return 0;
  return memory().addresses->take(round_up(length, page_size()), alignment).value_or(0);
}

void release_addresses(std::uintptr_t start) { memory().addresses->give_back(start); }

bool is_device_address(std::uintptr_t address) {
  return memory().addresses && address - memory().first_address < kMemorySize;
}

std::size_t free_device_memory() {
  forget_closed_dmabufs();
  memory().file->reclaim();
  const std::size_t size =
      settings().gpu_bytes != 0 ? std::min(settings().gpu_bytes, kMemorySize) : kMemorySize;
  return size - std::min(size, memory().file->offsets.used);
}

Region::Region(Vendor vendor, Kind kind, int gpu)
    : vendor(vendor), kind(kind), gpu(gpu), id(++memory().last_id) {}

void add_region(std::shared_ptr<Region> region) {
  count_live(region->on_host() ? "pinned" : "allocation", 1);
  auto& slot = table_of(region->vendor)[region->base];
  slot = std::move(region);
}

void remove_region(Region& region) {
  count_live(region.on_host() ? "pinned" : "allocation", -1);
  region.released = true;
  table_of(region.vendor).erase(std::uintptr_t{region.base});
}

std::shared_ptr<Region> find_region(std::optional<Vendor> vendor, std::uintptr_t address) {
  for (const Vendor owner : {Vendor::cuda, Vendor::rocm}) {
    if (vendor && vendor != owner) continue;
    auto region = region_before(owner, address);
    if (region && address < region->end()) return region;
  }
  return nullptr;
}

const std::map<std::uintptr_t, std::shared_ptr<Region>>& regions_of(Vendor vendor) {
  return table_of(vendor);
}

bool overlaps_region(Vendor vendor, std::uintptr_t address, std::size_t length) {
  const auto last = region_before(vendor, address + length - 1);
  return last && last->end() > address;
}

Extents resolve(std::optional<Vendor> vendor, std::uintptr_t address, std::size_t length, bool whole_pages) {
  Extents extents;
  while (length > 0) {
    auto region = whole_pages ? region_on_page(vendor, address) : find_region(vendor, address);
    if (!region || !region->accessible) return {};
    if (!extents.empty() && (region->kind != Kind::vmm || extents[0].region->kind != Kind::vmm)) return {};
    const std::size_t part =
        std::min(length, round_up(region->end(), whole_pages ? page_size() : 1) - address);
    extents.push_back({region, region->offset + address - region->base, part});
    address += part;
    length -= part;
  }
  return extents;
}

Extents pageable(Vendor vendor, std::uintptr_t address, std::size_t length) {
  return unlisted(vendor, borrow_host_pages(reinterpret_cast<void*>(address), length));
}

Extents snapshot(Vendor vendor, const Extents& of) {
  auto pages = std::make_shared<HeapPages>();
  for (const Extent& extent : of) {
    pages->storage.insert(pages->storage.end(), extent.bytes(), extent.bytes() + extent.length);
  }
  pages->bytes = pages->storage.data();
  pages->length = pages->storage.size();
  return unlisted(vendor, pages);
}

}  // namespace skua::sim
