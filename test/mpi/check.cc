// usage: mpi-check MEMORY,... STEP...
// Rank r keeps its buffers in the r-th memory type. Every step checks each byte and the guards around
// it, and rank 0 then prints what skua's wires carried in all ranks.
#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "memory/buffer.h"
#include "perftest/route_bytes.h"

namespace {

using skua::bench::Buffer;
using skua::bench::Memory;

constexpr std::size_t kGuard = 259;  // odd, and so are the addresses
constexpr int kSizes[] = {1, 4099, 300007};

struct World {
  int rank = 0;
  int size = 1;
  Memory memory = Memory::host;
  std::uint64_t round = 0;

  int next() const { return (rank + 1) % size; }
  int previous() const { return (rank + size - 1) % size; }
  std::uint64_t seed(int from, int to = 0) const { return (round * size + from) * size + to; }
};

// One block for each rank, side by side, between two guards.
class Blocks {
 public:
  Blocks(const World& world, int length)
      : buffer_(world.memory, 2 * kGuard + std::size_t{1} * world.size * length),
        length_(length),
        guard_(static_cast<std::byte>(++made_ * 16 + world.rank)) {
    buffer_.fill(guard_);
  }

  std::byte* at(int block) const { return buffer_.data() + offset(block); }
  void write(int block, std::uint64_t seed) { buffer_.write_pattern(seed, offset(block), length_); }

  void expect(int block, std::uint64_t seed) const {
    for (const auto& wrong :
         {buffer_.check_pattern(seed, offset(block), length_), buffer_.check_fill(guard_, 0, kGuard),
          buffer_.check_fill(guard_, buffer_.size() - kGuard, kGuard)}) {
      if (wrong)
        throw std::runtime_error("block " + std::to_string(block) + " or a guard: " + wrong->describe());
    }
  }

 private:
  std::size_t offset(int block) const { return kGuard + block * length_; }

  static inline int made_ = 0;
  Buffer buffer_;
  std::size_t length_;
  std::byte guard_;
};

class Window {
 public:
  Window(const World& world, const Blocks& blocks, int length) {
    MPI_Win_create(blocks.at(0), MPI_Aint{length} * world.size, length, MPI_INFO_NULL, MPI_COMM_WORLD,
                   &handle);
  }
  void close() { MPI_Win_free(&handle); }

  MPI_Win handle = MPI_WIN_NULL;
};

// Every rank to every other, and perhaps to itself.
template <bool kToSelf>
void send_receive(const World& world, int length) {
  Blocks out(world, length);
  Blocks in(world, length);
  std::vector<MPI_Request> requests;
  for (int peer = 0; peer < world.size; ++peer) {
    if (peer == world.rank && !kToSelf) continue;
    out.write(peer, world.seed(world.rank, peer));
    MPI_Isend(out.at(peer), length, MPI_BYTE, peer, 0, MPI_COMM_WORLD, &requests.emplace_back());
    MPI_Irecv(in.at(peer), length, MPI_BYTE, peer, 0, MPI_COMM_WORLD, &requests.emplace_back());
  }
  std::vector<MPI_Status> statuses(requests.size());
  MPI_Waitall(requests.size(), requests.data(), statuses.data());
  for (int peer = 0; peer < world.size; ++peer) {
    if (peer != world.rank || kToSelf) in.expect(peer, world.seed(peer, world.rank));
  }
}

void fence(const World& world, int length) {
  Blocks local(world, length);
  Blocks exposed(world, length);
  Window window(world, exposed, length);
  local.write(0, world.seed(world.rank));
  MPI_Win_fence(0, window.handle);
  MPI_Put(local.at(0), length, MPI_BYTE, world.next(), 1, length, MPI_BYTE, window.handle);
  MPI_Win_fence(0, window.handle);
  exposed.expect(1, world.seed(world.previous()));
  MPI_Get(local.at(1), length, MPI_BYTE, world.next(), 1, length, MPI_BYTE, window.handle);
  MPI_Win_fence(0, window.handle);
  local.expect(1, world.seed(world.rank));
  window.close();
}

// The ranks contend for each lock, and each reads back what it wrote before another can overwrite it.
void lock(const World& world, int length) {
  Blocks local(world, length);
  Blocks exposed(world, length);
  Window window(world, exposed, length);
  for (int target = 0; target < world.size; ++target) {
    if (target == world.rank) continue;
    local.write(0, world.seed(world.rank, target));
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, window.handle);
    for (const int block : {world.rank, target}) {
      MPI_Put(local.at(0), length, MPI_BYTE, target, block, length, MPI_BYTE, window.handle);
    }
    MPI_Win_flush(target, window.handle);
    MPI_Get(local.at(1), length, MPI_BYTE, target, target, length, MPI_BYTE, window.handle);
    MPI_Win_unlock(target, window.handle);
    local.expect(1, world.seed(world.rank, target));
  }
  MPI_Barrier(MPI_COMM_WORLD);
  for (int origin = 0; origin < world.size; ++origin) {
    if (origin != world.rank) exposed.expect(origin, world.seed(origin, world.rank));
  }
  window.close();
}

// The library allocates this window, in host memory; the origin's buffer may still be on a GPU.
void allocated_window(const World& world, int length) {
  Blocks local(world, length);
  std::byte* base = nullptr;
  MPI_Win window = MPI_WIN_NULL;
  MPI_Win_allocate(length, 1, MPI_INFO_NULL, MPI_COMM_WORLD, static_cast<void*>(&base), &window);
  local.write(0, world.seed(world.rank));
  MPI_Win_fence(0, window);
  MPI_Put(local.at(0), length, MPI_BYTE, world.next(), 0, length, MPI_BYTE, window);
  MPI_Win_fence(0, window);
  const std::span<const std::byte> arrived(base, length);
  if (const auto wrong = skua::bench::check_pattern(arrived, world.seed(world.previous()))) {
    throw std::runtime_error(wrong->describe());
  }
  MPI_Win_free(&window);
}

void broadcast(const World& world, int length) {
  Blocks blocks(world, length);
  blocks.write(world.rank, world.seed(world.rank));
  for (int root = 0; root < world.size; ++root) {
    MPI_Bcast(blocks.at(root), length, MPI_BYTE, root, MPI_COMM_WORLD);
    blocks.expect(root, world.seed(root));
  }
}

template <bool kInPlace>
void allgather(const World& world, int length) {
  Blocks out(world, length);
  Blocks in(world, length);
  (kInPlace ? in : out).write(world.rank, world.seed(world.rank));
  MPI_Allgather(kInPlace ? MPI_IN_PLACE : out.at(world.rank), length, MPI_BYTE, in.at(0), length, MPI_BYTE,
                MPI_COMM_WORLD);
  for (int peer = 0; peer < world.size; ++peer) in.expect(peer, world.seed(peer));
}

template <bool kInPlace>
void scatter_gather(const World& world, int length) {
  Blocks all(world, length);
  Blocks own(world, length);
  const bool is_root = world.rank == 0;
  std::byte* const mine = kInPlace && is_root ? static_cast<std::byte*>(MPI_IN_PLACE) : own.at(0);
  Blocks& holder = kInPlace && is_root ? all : own;
  for (int peer = 0; is_root && peer < world.size; ++peer) all.write(peer, world.seed(0, peer));
  MPI_Scatter(all.at(0), length, MPI_BYTE, mine, length, MPI_BYTE, 0, MPI_COMM_WORLD);
  holder.expect(0, world.seed(0, world.rank));
  holder.write(0, world.seed(world.rank, 1));
  MPI_Gather(mine, length, MPI_BYTE, all.at(0), length, MPI_BYTE, 0, MPI_COMM_WORLD);
  for (int peer = 0; is_root && peer < world.size; ++peer) all.expect(peer, world.seed(peer, 1));
}

void alltoall(const World& world, int length) {
  Blocks out(world, length);
  Blocks in(world, length);
  for (int peer = 0; peer < world.size; ++peer) out.write(peer, world.seed(world.rank, peer));
  MPI_Alltoall(out.at(0), length, MPI_BYTE, in.at(0), length, MPI_BYTE, MPI_COMM_WORLD);
  for (int peer = 0; peer < world.size; ++peer) in.expect(peer, world.seed(peer, world.rank));
}

void alltoall_to_others(const World& world, int length) {
  Blocks out(world, length);
  Blocks in(world, length);
  std::vector<int> counts;
  std::vector<int> offsets;
  for (int peer = 0; peer < world.size; ++peer) {
    (peer == world.rank ? in : out).write(peer, world.seed(world.rank, peer));
    counts.push_back(peer == world.rank ? 0 : length);
    offsets.push_back(peer * length);
  }
  MPI_Alltoallv(out.at(0), counts.data(), offsets.data(), MPI_BYTE, in.at(0), counts.data(), offsets.data(),
                MPI_BYTE, MPI_COMM_WORLD);
  for (int peer = 0; peer < world.size; ++peer) in.expect(peer, world.seed(peer, world.rank));
}

// The ranks whose memory the MPI cannot reduce copy it to the host and back; the others need not know.
template <bool kMpiKnowsCuda>
void allreduce(const World& world, int count) {
  std::vector<int> values(count);
  for (int i = 0; i < count; ++i) values[i] = (world.rank + 1) * i;
  Buffer buffer(world.memory, count * sizeof(int));
  buffer.upload(0, std::as_bytes(std::span(values)));
  if (!kMpiKnowsCuda || name_of(world.memory).starts_with("rocm")) {
    std::vector<int> host(count);
    buffer.download(0, std::as_writable_bytes(std::span(host)));
    MPI_Allreduce(MPI_IN_PLACE, host.data(), count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    buffer.upload(0, std::as_bytes(std::span(host)));
  } else {
    MPI_Allreduce(MPI_IN_PLACE, buffer.data(), count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  }
  buffer.download(0, std::as_writable_bytes(std::span(values)));
  for (int i = 0; i < count; ++i) {
    if (values[i] != world.size * (world.size + 1) / 2 * i) throw std::runtime_error("a sum is wrong");
  }
}

// Each rank's terms go round the ring from GPU to GPU, as in a collective library. The CPU adds them.
void ring_allreduce(const World& world, int count) {
  std::vector<int> sums(count);
  std::vector<int> terms(count);
  for (int i = 0; i < count; ++i) sums[i] = (world.rank + 1) * i;
  Buffer outgoing(world.memory, count * sizeof(int));
  Buffer incoming(world.memory, count * sizeof(int));
  outgoing.upload(0, std::as_bytes(std::span(sums)));
  for (int hop = 1; hop < world.size; ++hop) {
    MPI_Sendrecv(outgoing.data(), count, MPI_INT, world.next(), 0, incoming.data(), count, MPI_INT,
                 world.previous(), 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    incoming.download(0, std::as_writable_bytes(std::span(terms)));
    for (int i = 0; i < count; ++i) sums[i] += terms[i];
    std::swap(outgoing, incoming);
  }
  for (int i = 0; i < count; ++i) {
    if (sums[i] != world.size * (world.size + 1) / 2 * i) throw std::runtime_error("a sum is wrong");
  }
}

struct Step {
  const char* name;
  void (*run)(const World& world, int length);
};

constexpr Step kSteps[] = {
    {"send", send_receive<false>},
    {"send-to-self", send_receive<true>},
    {"fence", fence},
    {"lock", lock},
    {"allocated-window", allocated_window},
    {"bcast", broadcast},
    {"allgather", allgather<false>},
    {"allgather-in-place", allgather<true>},
    {"scatter-gather", scatter_gather<false>},
    {"scatter-gather-in-place", scatter_gather<true>},
    {"alltoall", alltoall},
    {"alltoallv-to-others", alltoall_to_others},
    {"allreduce", allreduce<true>},
    {"allreduce-through-host", allreduce<false>},
    {"ring-allreduce", ring_allreduce},
};

void run_step(World& world, const std::string& name) {
  const auto* step =
      std::ranges::find(kSteps, name, [](const Step& known) { return std::string(known.name); });
  if (step == std::end(kSteps)) throw std::runtime_error("no such step");
  const auto before = skua::perftest::bytes_so_far();
  for (const int length : kSizes) {
    ++world.round;
    step->run(world, length);
  }
  auto bytes = skua::perftest::bytes_since(before);
  MPI_Allreduce(MPI_IN_PLACE, bytes.data(), bytes.size(), MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
  if (world.rank != 0) return;
  std::printf("%s verified:", step->name);
  std::uint64_t on_gpu_routes = 0;
  for (std::size_t index = 0; index < bytes.size(); ++index) {
    const auto route = static_cast<skua::Route>(index);
    std::printf(" %s=%lu", name_of(route), bytes[index]);
    if (route != skua::Route::host) on_gpu_routes += bytes[index];
  }
  std::printf(" gpu=%lu\n", on_gpu_routes);
  std::fflush(stdout);
}

Memory memory_of(int rank, const std::string& list) {
  std::vector<std::string> names;
  std::istringstream words(list);
  while (std::getline(words, names.emplace_back(), ',')) {
  }
  const auto memory = skua::bench::memory_named(names[rank % std::max<std::size_t>(names.size() - 1, 1)]);
  if (!memory) throw std::runtime_error("no such memory");
  return *memory;
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  World world;
  MPI_Comm_rank(MPI_COMM_WORLD, &world.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &world.size);
  int next = 1;
  try {
    if (argc < 3 || world.size < 2) throw std::runtime_error("this takes memory types, steps and two ranks");
    world.memory = memory_of(world.rank, argv[next]);
    skua::bench::select_device(world.memory, 0);
    while (++next < argc) run_step(world, argv[next]);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "rank %d, %s: %s\n", world.rank, next < argc ? argv[next] : argv[0], error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
