#include <algorithm>
#include <cstring>

#include "tools/info/trials.h"
#include "tools/info/ucx_side.h"

namespace skua::info {

Result<GpuBuffer> GpuBuffer::allocate(const Trial& trial, std::size_t length, md::MemoryKind kind) {
  md::Runtime* runtime = runtime_named(trial.vendor);
  if (runtime == nullptr) return fail(UCS_ERR_NO_DEVICE, "the GPU's driver did not start a second time");
  GpuBuffer buffer;
  if (kind == md::MemoryKind::vmm) {
    const auto neighbour = allocate(trial, 1);  // names the context
    SKUA_TRY(neighbour);
    auto mapping = runtime->allocate_shareable(neighbour->allocation(), length);
    SKUA_TRY(mapping);
    void* address = reinterpret_cast<void*>((*mapping)->address);
    buffer.memory_ = {std::shared_ptr<md::Mapping>(std::move(*mapping)), address};
  } else {
    const auto address = runtime->allocate(trial.device, kind, length);
    SKUA_TRY(address);
    buffer.memory_ = {*address, [runtime](void* memory) { static_cast<void>(runtime->free(memory)); }};
  }
  const auto allocation = runtime->classify(buffer.address());
  if (!allocation)
    return fail(UCS_ERR_IO_ERROR, "the GPU's driver does not know the memory that it allocated");
  buffer.allocation_ = *allocation;
  return buffer;
}

Result<> GpuBuffer::copy(md::Direction direction, std::span<std::byte> host) const {
  return allocation_.runtime->copy(allocation_, direction, host.data(),
                                   reinterpret_cast<std::uintptr_t>(address()), host.size());
}

std::vector<std::byte> make_pattern(std::size_t length, std::uint64_t seed) {
  std::vector<std::byte> bytes(length);
  for (std::size_t at = 0; at < length; at += sizeof seed) {
    const std::uint64_t word = (at + (seed << 40) + 1) * 0x9e3779b97f4a7c15 + seed * 0x0101010101010101;
    std::memcpy(&bytes[at], &word, std::min(sizeof word, length - at));
  }
  return bytes;
}

Result<> compare(std::span<const std::byte> found, std::span<const std::byte> wanted, const char* after) {
  if (std::memcmp(found.data(), wanted.data(), wanted.size()) == 0) return {};
  std::size_t wrong = 0;
  for (std::size_t i = 0; i < wanted.size(); ++i) wrong += found[i] != wanted[i] ? 1 : 0;
  return fail(UCS_ERR_IO_ERROR, "{} of {} bytes were wrong after {}", wrong, wanted.size(), after);
}

}  // namespace skua::info
