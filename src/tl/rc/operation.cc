#include "tl/rc/operation.h"

#include <cstring>

namespace skua::rc {

std::size_t Operation::length() const {
  if (head.kind == Kind::probe) return 0;
  if (head.local != Local::pieces) return own_piece.length;
  std::size_t total = 0;
  for (const ibv_sge& piece : std::span(pieces).first(piece_count)) total += piece.length;
  return total;
}

void Operation::carry(std::span<const std::byte> payload) {
  // std::ranges::copy goes byte by byte here.
  if (!payload.empty()) std::memcpy(bytes, payload.data(), payload.size());
  own_piece.length = payload.size();
}

void Operation::carry(std::initializer_list<std::uint64_t> words) {
  for (const std::uint64_t word : words) {
    store_le(bytes + own_piece.length, word);
    own_piece.length += sizeof word;
  }
}

void Operation::gather(std::span<const ibv_sge> from, bool borrowed) {
  head.local = Local::pieces;
  if (borrowed) head.flags |= kBorrowed;
  piece_count = 0;
  // To some devices a piece of no bytes is one of 2 GiB.
  for (const ibv_sge& piece : from) {
    if (piece.length != 0) pieces[piece_count++] = piece;
  }
}

void Operation::signal(const Continuation& next_step) {
  head.flags |= kSignalled;
  then = next_step;
  bounce = nullptr;
}

// A short message takes the quick way only if an operation is idle.
void OperationPool::grow() {
  constexpr int kChunk = 64;
  for (int i = 0; i < kChunk; ++i) {
    Operation& added = all_.emplace_back();
    give_back(added, added);
  }
}

}  // namespace skua::rc
