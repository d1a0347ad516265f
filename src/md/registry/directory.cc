#include "md/registry/directory.h"

#include <unistd.h>

#include "base/random.h"
#include "md/registry/remote_key.h"

namespace skua::md {
namespace {

// Process ids repeat across containers, and random bits across a fork.
std::uint64_t this_process() {
  static const std::uint64_t bits = random_bits();
  return bits ^ static_cast<std::uint64_t>(getpid());
}

}  // namespace

Result<std::shared_ptr<Directory>> Directory::create(const Settings& settings) {
  auto memory = SharedMemory::create("skua-directory", kSize);
  SKUA_TRY(memory);
  auto directory = std::make_shared<Directory>(std::move(*memory));
  directory->layout().process = this_process();
  for (const Route route : settings.routes) directory->layout().routes |= 1U << static_cast<unsigned>(route);
  return directory;
}

Result<std::shared_ptr<Directory>> Directory::attach(const FileDescriptor& fd) {
  auto memory = SharedMemory::attach(fd, kSize, kSize);
  SKUA_TRY(memory);
  return std::make_shared<Directory>(std::move(*memory));
}

bool Directory::is_of_this_process() const { return layout().process == this_process(); }

std::uint64_t Directory::make_token(std::size_t slot) {
  return ((random_bits() | 1) * kSlots + slot) & RemoteKey::kTokenMask;
}

}  // namespace skua::md
