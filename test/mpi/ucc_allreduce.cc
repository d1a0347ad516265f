// usage: ucc-allreduce MEMORY...    (one for each rank of an MPI job, which only introduces the ranks)
// An all-reduce of GPU buffers by UCC's collectives: an all-to-all gives each rank all terms of its share,
// and an all-gather spreads the sums. The CPU adds, since the simulated GPUs run no kernel of UCC's.
// It fails on a wrong sum, and unless skua's wires carry every byte of the longest.
#define OMPI_SKIP_MPICXX
#include <mpi.h>
#include <ucc/api/ucc.h>

#include <cstdio>
#include <stdexcept>
#include <string>
#include <vector>

#include "memory/buffer.h"
#include "perftest/route_bytes.h"

namespace {

using skua::bench::Buffer;
using skua::bench::Memory;

void require_ucc(ucc_status_t status, const char* call) {
  if (status != UCC_OK) throw std::runtime_error(std::string(call) + ": " + ucc_status_string(status));
}

class Team {
 public:
  Team() {
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    ucc_lib_config_h defaults = nullptr;
    require_ucc(ucc_lib_config_read(nullptr, nullptr, &defaults), "ucc_lib_config_read");
    const ucc_lib_params_t plain{};
    require_ucc(ucc_init(&plain, defaults, &library_), "ucc_init");
    ucc_lib_config_release(defaults);
    open_context();
    ucc_team_params_t members{};
    members.mask = UCC_TEAM_PARAM_FIELD_OOB;
    members.oob = through_mpi();
    require_ucc(ucc_team_create_post(&context_, 1, &members, &team_), "ucc_team_create_post");
    finish([&] { return ucc_team_create_test(team_); });
  }

  void run(ucc_coll_args_t arguments) {
    ucc_coll_req_h request = nullptr;
    require_ucc(ucc_collective_init(&arguments, &request, team_), "ucc_collective_init");
    require_ucc(ucc_collective_post(request), "ucc_collective_post");
    finish([&] { return ucc_collective_test(request); });
    ucc_collective_finalize(request);
  }

  // Not a destructor: a rank that has failed must not wait for the others.
  void leave() {
    finish([&] { return ucc_team_destroy(team_); });
    ucc_context_destroy(context_);
    ucc_finalize(library_);
  }

  int rank = 0;
  int size = 0;

 private:
  void open_context() {
    ucc_context_config_h defaults = nullptr;
    require_ucc(ucc_context_config_read(library_, nullptr, &defaults), "ucc_context_config_read");
    ucc_context_params_t members{};
    members.mask = UCC_CONTEXT_PARAM_FIELD_OOB;
    members.oob = through_mpi();
    require_ucc(ucc_context_create(library_, &members, defaults, &context_), "ucc_context_create");
    ucc_context_config_release(defaults);
  }

  // UCC progresses its context while it tests, and uses one exchange at a time.
  ucc_oob_coll_t through_mpi() {
    const auto start = [](void* mine, void* all, std::size_t length, void* pending, void** request) {
      MPI_Iallgather(mine, length, MPI_BYTE, all, length, MPI_BYTE, MPI_COMM_WORLD,
                     static_cast<MPI_Request*>(*request = pending));
      return UCC_OK;
    };
    const auto test = [](void* request) {
      int done = 0;
      MPI_Test(static_cast<MPI_Request*>(request), &done, MPI_STATUS_IGNORE);
      return done != 0 ? UCC_OK : UCC_INPROGRESS;
    };
    return {start,
            test,
            [](void*) { return UCC_OK; },
            static_cast<void*>(&exchange_),
            std::uint32_t(size),
            std::uint32_t(rank)};
  }

  template <class Test>
  void finish(Test test) {
    ucc_status_t status = UCC_OK;
    while ((status = test()) > UCC_OK) ucc_context_progress(context_);
    require_ucc(status, "a request");
  }

  MPI_Request exchange_ = MPI_REQUEST_NULL;
  ucc_lib_h library_ = nullptr;
  ucc_context_h context_ = nullptr;
  ucc_team_h team_ = nullptr;
};

ucc_coll_buffer_info_t integers_in(const Buffer& buffer) {
  const bool amd = name_of(buffer.memory()).starts_with("rocm");
  return {buffer.data(), buffer.size() / sizeof(int), UCC_DT_INT32,
          amd ? UCC_MEMORY_TYPE_ROCM : UCC_MEMORY_TYPE_CUDA};
}

void allreduce_in_shares(Team& team, Memory memory, int share) {
  const int count = share * team.size;
  std::vector<int> values(count);
  for (int i = 0; i < count; ++i) values[i] = (team.rank + 1) * (i + 1);
  Buffer own(memory, count * sizeof(int));
  Buffer terms(memory, count * sizeof(int));
  own.upload(0, std::as_bytes(std::span(values)));

  ucc_coll_args_t step{};
  step.coll_type = UCC_COLL_TYPE_ALLTOALL;
  step.src.info = integers_in(own);
  step.dst.info = integers_in(terms);
  team.run(step);

  terms.download(0, std::as_writable_bytes(std::span(values)));
  for (int i = share; i < count; ++i) values[i % share] += values[i];
  own.upload(sizeof(int) * share * team.rank, std::as_bytes(std::span(values).first(share)));

  step.coll_type = UCC_COLL_TYPE_ALLGATHER;
  step.mask = UCC_COLL_ARGS_FIELD_FLAGS;
  step.flags = UCC_COLL_ARGS_FLAG_IN_PLACE;
  step.dst.info = integers_in(own);
  team.run(step);

  own.download(0, std::as_writable_bytes(std::span(values)));
  for (int i = 0; i < count; ++i) {
    if (values[i] != team.size * (team.size + 1) / 2 * (i + 1)) throw std::runtime_error("a sum is wrong");
  }
}

std::uint64_t gpu_bytes_of(Team& team, Memory memory, int share) {
  ucc_coll_args_t barrier{};
  barrier.coll_type = UCC_COLL_TYPE_BARRIER;
  team.run(barrier);
  const auto before = skua::perftest::bytes_so_far();
  allreduce_in_shares(team, memory, share);
  team.run(barrier);
  const auto bytes = skua::perftest::bytes_since(before);
  std::uint64_t total = 0;
  for (std::size_t route = 0; route < bytes.size(); ++route) {
    if (static_cast<skua::Route>(route) != skua::Route::host) total += bytes[route];
  }
  MPI_Allreduce(MPI_IN_PLACE, &total, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
  return total;
}

void verify_sizes(std::span<char*> memories) {
  Team team;
  const auto memory =
      std::ssize(memories) == team.size ? skua::bench::memory_named(memories[team.rank]) : std::nullopt;
  if (!memory || is_host(*memory)) throw std::runtime_error("this takes a kind of GPU memory for each rank");
  skua::bench::select_device(*memory, 0);
  // Between vendors, UCP takes shorter messages through its own fragments, which no counter shows.
  for (const int share : {1, 4099}) allreduce_in_shares(team, *memory, share);
  constexpr int kLongShare = 300007;
  const std::uint64_t carried = gpu_bytes_of(team, *memory, kLongShare);
  // In the all-to-all a rank sends to itself too.
  const std::uint64_t sent = sizeof(int) * kLongShare * team.size * (2 * team.size - 1);
  if (team.rank == 0) std::printf("verified: skua carried %lu of %lu bytes\n", carried, sent);
  if (carried != sent) throw std::runtime_error("some bytes went around skua's wires");
  team.leave();
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  try {
    verify_sizes(std::span(argv + 1, argc - 1));
  } catch (const std::exception& error) {
    std::fflush(stdout);
    std::fprintf(stderr, "ucc-allreduce: %s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
