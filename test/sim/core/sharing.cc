#include "sim/core/sharing.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <string>

namespace skua::sim {
namespace {

// An exported descriptor's file position holds the pages' offset and length, in these units, and the tag.
constexpr std::size_t kUnit = 4096;
constexpr unsigned kFieldBits = 24;
constexpr unsigned kTagBits = 8;

struct ImportedPages : Pages {
  ~ImportedPages() override { munmap(bytes, length); }
};

// A lock belongs to the open file, and so lasts as long as a descriptor or a mapping of that does.
flock apply(int file, int command, short type, std::size_t start, std::size_t length) {
  flock lock{};
  lock.l_type = type;
  lock.l_start = static_cast<off_t>(start);
  lock.l_len = static_cast<off_t>(length);
  if (fcntl(file, command, &lock) != 0) lock.l_type = F_UNLCK;
  return lock;
}

int reopen_and_lock(pid_t process, int file, std::size_t offset, std::size_t length) {
  const std::string owner = process == getpid() ? "self" : std::to_string(process);
  const int reopened = open(("/proc/" + owner + "/fd/" + std::to_string(file)).c_str(), O_RDWR | O_CLOEXEC);
  if (reopened >= 0) apply(reopened, F_OFD_SETLK, F_RDLCK, offset, length);
  return reopened;
}

std::shared_ptr<Pages> map_pages(int file, std::size_t offset, std::size_t length) {
  struct stat status {};
  if (fstat(file, &status) != 0 || status.st_size != kMemorySize || offset + length > kMemorySize)
    return nullptr;
  void* start = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED, file, static_cast<off_t>(offset));
  if (start == MAP_FAILED) return nullptr;
  madvise(start, length, MADV_DONTFORK);
  auto pages = std::make_shared<ImportedPages>();
  pages->bytes = static_cast<std::byte*>(start);
  pages->length = length;
  return pages;
}

// While a name is valid, its owner locks this byte beyond the end of the file.
std::size_t byte_of(std::uint64_t serial) { return kMemorySize + serial; }

}  // namespace

PagesName name_pages(Pages& pages) {
  static std::uint64_t last_serial = 0;
  if (pages.serial == 0) {
    pages.serial = ++last_serial;
    apply(pages.file, F_OFD_SETLK, F_RDLCK, byte_of(pages.serial), 1);
  }
  return {getpid(), pages.file, pages.file_offset, pages.length, pages.serial};
}

std::shared_ptr<Pages> import_pages(const PagesName& name) {
  const int file = reopen_and_lock(name.process, name.file, name.file_offset, name.length);
  if (file < 0) return nullptr;
  auto pages =
      is_imported(file, byte_of(name.serial), 1) ? map_pages(file, name.file_offset, name.length) : nullptr;
  close(file);
  return pages;
}

int export_pages(Pages& pages, int tag) {
  if (pages.file < 0) return -1;
  name_pages(pages);
  const int file = reopen_and_lock(getpid(), pages.file, pages.file_offset, pages.length);
  const std::uint64_t position = (pages.file_offset / kUnit << kFieldBits | pages.length / kUnit) << kTagBits;
  if (file >= 0) lseek(file, static_cast<off_t>(position | tag), SEEK_SET);
  return file;
}

std::shared_ptr<Pages> import_pages(int descriptor, int& tag) {
  const off_t position = lseek(descriptor, 0, SEEK_CUR);
  if (position <= 0) return nullptr;
  tag = static_cast<int>(position % (1 << kTagBits));
  const std::size_t fields = position >> kTagBits;
  return map_pages(descriptor, (fields >> kFieldBits) * kUnit, fields % (1 << kFieldBits) * kUnit);
}

void withdraw_name(const Pages& pages) { apply(pages.file, F_OFD_SETLK, F_UNLCK, byte_of(pages.serial), 1); }

bool is_imported(int file, std::size_t file_offset, std::size_t length) {
  return apply(file, F_OFD_GETLK, F_WRLCK, file_offset, length).l_type != F_UNLCK;
}

}  // namespace skua::sim
