#include "sim/core/dmabuf.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/udmabuf.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

namespace skua::sim {
namespace {

using FileId = std::pair<dev_t, ino_t>;

struct Export {
  Counted counted{"dmabuf"};
  int fd = -1;
  Extents extents;
  bool over_pcie = false;
};

auto& exports() { return immortal<std::map<FileId, Export>>(); }

FileId id_of(int fd) {
  struct stat status {};
  return fstat(fd, &status) == 0 ? FileId{status.st_dev, status.st_ino} : FileId{};
}

int create_udmabuf(int device, const Extents& extents) {
  std::vector<std::uint64_t> request(1 +
                                     extents.size() * sizeof(udmabuf_create_item) / sizeof(std::uint64_t));
  auto* list = reinterpret_cast<udmabuf_create_list*>(request.data());
  list->flags = UDMABUF_FLAGS_CLOEXEC;
  for (const Extent& extent : extents) {
    const Pages& pages = *extent.region->pages;
    list->list[list->count++] = {static_cast<__u32>(pages.file), 0, pages.file_offset + extent.offset,
                                 extent.length};
  }
  return ioctl(device, UDMABUF_CREATE_LIST, list);
}

int create_stand_in(const Extents& extents) {
  std::size_t length = 0;
  for (const Extent& extent : extents) length += extent.length;
  const int fd = memfd_create("skua-sim-dmabuf", MFD_CLOEXEC);
  if (fd < 0 || ftruncate(fd, length) == 0) return fd;
  close(fd);
  return -1;
}

bool was_closed(const std::pair<const FileId, Export>& entry) {
  return id_of(entry.second.fd) != entry.first;
}

}  // namespace

int export_dmabuf(const Extents& extents, bool over_pcie) {
  forget_closed_dmabufs();
  const int device = open("/dev/udmabuf", O_RDWR | O_CLOEXEC);
  int fd = device >= 0 ? create_udmabuf(device, extents) : -1;
  if (device >= 0) close(device);
  if (fd < 0) fd = create_stand_in(extents);  // also for more than udmabuf's limit, which is usually 64 MiB
  if (fd < 0) return -1;
  Export& entry = exports()[id_of(fd)];
  entry.fd = fd;
  entry.extents = extents;
  entry.over_pcie = over_pcie;
  return fd;
}

bool is_over_pcie(int fd) {
  const auto found = exports().find(id_of(fd));
  return found != exports().end() && found->second.over_pcie;
}

const Extents* find_dmabuf(int fd) {
  const auto found = exports().find(id_of(fd));
  return found == exports().end() ? nullptr : &found->second.extents;
}

Extents map_kfd_dmabuf(int fd) {
  if (fcntl(fd, F_GET_SEALS) != kDmabufSeals) return {};
  auto region = std::make_shared<Region>(Vendor::rocm, Kind::device, 0);
  const std::size_t length = lseek(fd, 0, SEEK_END);
  region->pages = allocate_host_pages(length);
  if (!region->pages ||
      mmap(region->pages->bytes, length, PROT_READ, MAP_SHARED | MAP_FIXED, fd, 0) == MAP_FAILED)
    return {};
  region->pages->file = fd;
  return {{region, 0, length}};
}

void forget_closed_dmabufs() {
  if (std::none_of(exports().begin(), exports().end(), was_closed)) return;
  DIR* descriptors = opendir("/proc/self/fd");
  if (descriptors == nullptr) return;
  while (const dirent* entry = readdir(descriptors)) {
    const int fd = std::atoi(entry->d_name);
    if (const auto duplicate = exports().find(id_of(fd)); duplicate != exports().end())
      duplicate->second.fd = fd;
  }
  closedir(descriptors);
  std::erase_if(exports(), was_closed);
}

}  // namespace skua::sim
