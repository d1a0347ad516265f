#include "tl/rc/buffers.h"

namespace skua::rc {
namespace {

constexpr std::size_t kBuffersInChunk = 32;
constexpr std::size_t kMaxChunks = 64;

}  // namespace

Result<SendBuffer*> SendBuffers::grow(bool urgent) {
  if (memory_.size() >= kMaxChunks && !urgent) return nullptr;
  PinnedMemory chunk;
  if (const Result<> pinned = chunk.open(device_, kBuffersInChunk * kSegment, IBV_ACCESS_LOCAL_WRITE);
      !pinned) {
    return memory_.empty() || urgent ? Result<SendBuffer*>(pinned.error()) : nullptr;
  }
  const PinnedMemory& memory = memory_.emplace_back(std::move(chunk));
  for (std::size_t i = 0; i < kBuffersInChunk; ++i) {
    give_back(all_.emplace_back(SendBuffer{nullptr, memory.data() + i * kSegment, memory.local_key()}));
  }
  return take();
}

Result<> ReceiveBuffers::grow(Device& device, int count) {
  PinnedMemory chunk;
  SKUA_TRY(chunk.open(device, count * kSegment, IBV_ACCESS_LOCAL_WRITE));
  const PinnedMemory& memory = memory_.emplace_back(std::move(chunk));
  for (int i = 0; i < count; ++i) {
    ReceiveBuffer& buffer = all_.emplace_back();
    buffer.room = {memory.address() + i * kSegment, kSegment, memory.local_key()};
    buffer.request = {reinterpret_cast<std::uintptr_t>(&buffer), nullptr, &buffer.room, 1};
    recycle(buffer);
  }
  return refill();
}

Result<> ReceiveBuffers::refill() {
  ibv_recv_wr* refused = nullptr;
  const int outcome = shared_ != nullptr ? ibv_post_srq_recv(shared_, spent_, &refused)
                                         : ibv_post_recv(own_, spent_, &refused);
  spent_ = outcome == 0 ? nullptr : refused;
  until_refill_ = batch_;
  for (const ibv_recv_wr* left = spent_; left != nullptr; left = left->next) --until_refill_;
  return verbs::checked(outcome, shared_ != nullptr ? "ibv_post_srq_recv" : "ibv_post_recv");
}

}  // namespace skua::rc
