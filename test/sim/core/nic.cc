// Soft-RoCE pins only ordinary mappings. So GPU memory is registered through a short-lived mapping of the
// memory file, under the address that the caller gave.
#include "sim/core/nic.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <cerrno>
#include <cstring>

#include "sim/core/dmabuf.h"

namespace skua::sim {
namespace {

constexpr unsigned kDmabufAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
                                   IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_RELAXED_ORDERING;
constexpr std::uint64_t kMisroute = std::uint64_t{1} << 50;

ibv_mr* refuse(int error) {
  errno = error;
  return nullptr;
}

Extents slice(const Extents& extents, std::size_t offset, std::size_t length) {
  Extents part;
  for (const Extent& extent : extents) {
    const std::size_t skipped = std::min(offset, extent.length);
    const std::size_t taken = std::min(length, extent.length - skipped);
    if (taken > 0) part.push_back({extent.region, extent.offset + skipped, taken});
    offset -= skipped;
    length -= taken;
  }
  return length == 0 ? part : Extents{};
}

std::size_t length_of(const Extents& extents) {
  std::size_t length = 0;
  for (const Extent& extent : extents) length += extent.length;
  return length;
}

bool fill_window(std::byte* at, const Extents& pages) {
  for (const Extent& extent : pages) {
    const Pages& source = *extent.region->pages;
    if (settings().drop_writes) {
      std::memcpy(at, extent.bytes(), extent.length);
    } else if (mmap(at, extent.length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, source.file,
                    source.file_offset + extent.offset) == MAP_FAILED) {
      return false;
    }
    at += extent.length;
  }
  return true;
}

class SimulatedNic final : public Nic {
 public:
  int injected_error(const char* function, int usual_error) override {
    return sim::injected_error(function, usual_error);
  }
  const std::atomic<bool>& faults_were_set() override { return sim::faults_were_set(); }
  void count_live(const char* kind, long change) override { sim::count_live(kind, change); }

  ibv_mr* register_address(Register real, ibv_pd* pd, void* address, std::size_t length, std::uint64_t iova,
                           unsigned access) override {
    const auto start = reinterpret_cast<std::uintptr_t>(address);
    std::unique_lock lock(mutex());
    const auto region = find_region(std::nullopt, start);
    if (region && region->kind == Kind::managed) return refuse(EFAULT);
    if (!is_device_address(start)) {
      lock.unlock();
      return real(pd, address, length, iova, access);
    }
    const std::size_t skew = start % page_size();
    const Extents pages = resolve(std::nullopt, start - skew, round_up(skew + length, page_size()), true);
    if (!settings().peermem || pages.empty()) return refuse(EFAULT);
    for (const Extent& extent : pages) {
      if (!extent.region->rdma_capable || !has_gdr(extent.region->gpu)) return refuse(EFAULT);
    }
    return register_pages(real, pd, pages, address, length, iova, access);
  }

  ibv_mr* register_dmabuf(Register real, ibv_pd* pd, std::uint64_t offset, std::size_t length,
                          std::uint64_t iova, int fd, unsigned access, bool data_direct) override {
    const Lock lock;
    const std::size_t skew = offset % page_size();
    if (!settings().nic_dmabuf) return refuse(EOPNOTSUPP);
    if (skew != iova % page_size() || (access & ~kDmabufAccess) != 0) return refuse(EINVAL);
    if (fcntl(fd, F_GETFD) < 0) return refuse(EBADF);
    const Extents of_kfd = map_kfd_dmabuf(fd);
    const Extents* exported = of_kfd.empty() ? find_dmabuf(fd) : &of_kfd;
    if (exported == nullptr || length == 0 || length > kMemorySize) return refuse(EINVAL);
    const Extents pages = slice(*exported, offset - skew, round_up(skew + length, page_size()));
    if (pages.empty()) return refuse(EINVAL);
    // Each function reaches only what is mapped for its own way, and nothing tells before an access.
    if (data_direct != is_over_pcie(fd)) iova ^= kMisroute;
    return register_pages(real, pd, pages, reinterpret_cast<void*>(offset), length, iova, access);
  }

  int deregister(int (*real)(ibv_mr*), ibv_mr* mr) override {
    const Lock lock;
    if (const int error = real(mr)) return error;
    if (const auto entry = registered_.extract(mr)) bar_used_by(entry.mapped()) -= length_of(entry.mapped());
    return 0;
  }

 private:
  std::size_t& bar_used_by(const Extents& pages) {
    return bar_used_[{pages[0].region->vendor, pages[0].region->gpu}];
  }

  // `address` is what verbs report in mr->addr.
  ibv_mr* register_pages(Register real, ibv_pd* pd, const Extents& pages, void* address, std::size_t length,
                         std::uint64_t iova, unsigned access) {
    const std::size_t span = length_of(pages);
    if (settings().bar_bytes != 0 && bar_used_by(pages) + span > settings().bar_bytes) return refuse(ENOMEM);
    auto window = allocate_host_pages(span);
    if (!window || !fill_window(window->bytes, pages)) return refuse(ENOMEM);
    const std::size_t skew = reinterpret_cast<std::uintptr_t>(address) % page_size();
    ibv_mr* mr = real(pd, window->bytes + skew, length, settings().acs ? iova ^ kMisroute : iova, access);
    const int error = errno;
    window.reset();  // The pages stay pinned.
    if (mr == nullptr) return refuse(error);
    mr->addr = address;
    bar_used_by(pages) += span;
    registered_[mr] = pages;
    return mr;
  }

  // After a free, a key goes on reaching the old pages, never those of the address's next owner.
  std::map<ibv_mr*, Extents> registered_;
  std::map<std::pair<Vendor, int>, std::size_t> bar_used_;
};

}  // namespace

Nic* skua_sim_nic() { return &immortal<SimulatedNic>(); }

}  // namespace skua::sim
