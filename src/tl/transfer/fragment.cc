#include "tl/transfer/fragment.h"

#include <cstring>

namespace skua::transfer {

using md::Directory;

bool Fragment::acquire() {
  return import == nullptr ||
         (import->is_live() &&
          import->owner->key(import_token).leases.acquire(Directory::generation_of(import_token)));
}

bool Fragment::release() {
  return import == nullptr ||
         import->owner->key(import_token).leases.release(Directory::generation_of(import_token));
}

void Fragment::copy_on_host(HostPool& pool, std::size_t offset) const {
  void* buffer = reinterpret_cast<void*>(address);
  std::memcpy(sends ? pool.at(offset) : buffer, sends ? buffer : pool.at(offset), length);
}

void Fragment::drop_resources() {
  block.shrink(0);
  if (import != nullptr) --std::exchange(import, nullptr)->users;
}

}  // namespace skua::transfer
