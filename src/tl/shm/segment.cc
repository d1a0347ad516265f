#include "tl/shm/segment.h"

namespace skua::shm {
namespace {

constexpr std::size_t kLargestPage = std::size_t{64} << 10;
constexpr std::size_t kLargestPool = std::size_t{2} << 30;

Result<std::shared_ptr<Segment>> wrap(Result<SharedMemory> memory) {
  SKUA_TRY(memory);
  return std::make_shared<Segment>(std::move(*memory));
}

}  // namespace

Result<std::shared_ptr<Segment>> Segment::create(std::size_t pool_bytes) {
  return wrap(SharedMemory::create("skua-pool", pool_bytes / kLargestPage * kLargestPage + kLargestPage));
}

Result<std::shared_ptr<Segment>> Segment::attach(const FileDescriptor& fd) {
  return wrap(SharedMemory::attach(fd, 2 * kLargestPage, kLargestPool + kLargestPage));
}

Segment::Segment(SharedMemory memory)
    : memory_(std::move(memory)), pool_(memory_.bytes().first(memory_.bytes().size() - kLargestPage)) {}

}  // namespace skua::shm
