#include "tl/rc/chunk_keys.h"

#include <uct/api/uct.h>

namespace skua::rc {
namespace {

constexpr std::size_t kChunksInReply = (kMaxShort / sizeof(std::uint64_t) - 1) / 2;
constexpr std::size_t kMostChunks = 16384;  // far more than one transfer needs
constexpr std::uint64_t kNeedsFlush = std::uint64_t{1} << 32;

}  // namespace

void list_chunks(md::Registry& registry, std::span<const std::byte> request, Operation& reply) {
  const std::uint64_t address = word_at(request, 1);
  const auto binding = registry.admit(word_at(request, 0), address, 1,
                                      UCT_MD_MEM_ACCESS_REMOTE_PUT | UCT_MD_MEM_ACCESS_REMOTE_GET);
  if (!binding) return;
  const auto chunks = (*binding)->chunks_from(address);
  if (!chunks.empty()) reply.carry({chunks.front().range.begin});
  const std::uint64_t flags = (*binding)->access.needs_flush ? kNeedsFlush : 0;
  for (const auto& chunk : chunks.first(std::min(chunks.size(), kChunksInReply))) {
    // The NIC would go on writing to the pages of a chunk that has been replaced, and report success.
    if (!(*binding)->is_current(chunk.range)) break;
    reply.carry({chunk.range.end, chunk.memory->remote_key | flags});
  }
}

std::optional<ChunkKeys::Chunk> ChunkKeys::find(md::RemoteKey buffer, std::uint64_t address) const {
  const auto below = chunks_.lower_bound({buffer.bits(), address});
  if (below == chunks_.end() || below->first.first != buffer.bits()) return std::nullopt;
  if (address >= below->second.end && address != below->first.second) return std::nullopt;
  return below->second;
}

void ChunkKeys::ask(md::RemoteKey buffer, std::uint64_t address, Operation& request) {
  asked_ = {buffer.bits(), address};
  request.carry({buffer.token(), address});
}

void ChunkKeys::take(std::span<const std::byte> reply) {
  if (!asked_) return;
  const auto [buffer, address] = *asked_;
  asked_.reset();
  if (chunks_.size() >= kMostChunks) chunks_.clear();
  std::uint64_t begin = word_at(reply, 0);
  for (std::size_t at = 1; at < 2 * kChunksInReply && word_at(reply, at) > begin; at += 2) {
    const std::uint64_t word = word_at(reply, at + 1);
    const md::RemoteKey key(Route::dmabuf, true, (word & kNeedsFlush) != 0, static_cast<std::uint32_t>(word));
    chunks_.insert_or_assign({buffer, begin}, Chunk{word_at(reply, at), key});
    begin = word_at(reply, at);
  }
  if (!find(md::RemoteKey(buffer), address))
    chunks_.emplace(Place{buffer, address}, Chunk{address, md::RemoteKey(buffer)});
}

}  // namespace skua::rc
