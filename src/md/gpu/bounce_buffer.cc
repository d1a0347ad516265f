#include "md/gpu/bounce_buffer.h"

#include <sys/mman.h>

#include <cerrno>

namespace skua::md {

Result<BounceBuffer> BounceBuffer::create(const Allocation& user, std::size_t size) {
  // Shared, because after a fork() copy-on-write could part private pages from their pins.
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return system_failure("mmap of a bounce buffer", errno);
  BounceBuffer buffer(static_cast<std::byte*>(pages), size);
  auto pin = user.runtime->pin(user, pages, size);
  SKUA_TRY(pin);
  buffer.pin_ = std::move(*pin);
  return buffer;
}

void BounceBuffer::Unmap::operator()(std::byte* pages) const { munmap(pages, size); }

}  // namespace skua::md
