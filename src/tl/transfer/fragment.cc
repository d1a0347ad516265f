#include "tl/transfer/fragment.h"

#include <cstring>

namespace skua::transfer {

bool Fragment::acquire() { return import == nullptr || import->acquire(import_token); }

bool Fragment::release() { return import == nullptr || import->release(import_token); }

void Fragment::copy_on_host(HostPool& pool, std::size_t offset) const {
  void* buffer = reinterpret_cast<void*>(address);
  std::memcpy(sends ? pool.at(offset) : buffer, sends ? buffer : pool.at(offset), length);
}

void Fragment::drop_resources() {
  block.shrink(0);
  if (import != nullptr) --std::exchange(import, nullptr)->users;
}

}  // namespace skua::transfer
