#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

// The copy kernel's text, which the driver compiles, and the data that it shares with the host.
namespace skua::md::cuda::kernel {

constexpr unsigned kThreads = 256;
constexpr std::size_t kTileBytes = std::size_t{16} << 10;  // what a block moves in one step
constexpr std::size_t kCounters = 4096;

// The blocks (x, 0) to (x, gridDim.y - 1) share piece x, tile by tile.
struct Piece {
  std::uint64_t destination;
  std::uint64_t source;
  std::uint64_t length;
};

constexpr std::uint32_t kCopied = 1;
constexpr std::uint32_t kSkipped = 2;

// In pinned host memory, one for each launch.
struct alignas(64) Status {
  std::uint32_t outcome;    // by the last block, once every byte is visible to the whole system
  std::uint32_t started;    // by a cancellable launch, before it reads `cancelled`
  std::uint32_t cancelled;  // by the host: 1 has the launch copy nothing
};

struct Header {
  std::uint64_t status;
  std::uint64_t table;    // the pieces, in pinned host memory; 0 if they follow the header
  std::uint32_t counter;  // which one counts the finished blocks; launches that share it must not overlap
  std::uint32_t cancellable;
};

// A launch costs more the larger its parameter is, so there is an entry for each of these numbers of pieces.
constexpr std::array<std::size_t, 2> kInlinePieces = {8, 128};

struct Parameter {
  Header header;
  std::array<Piece, kInlinePieces.back()> pieces;
};

inline std::string entry_name(std::size_t inline_pieces) {
  return "skua_copy_" + std::to_string(inline_pieces);
}

std::string source();

}  // namespace skua::md::cuda::kernel
