// The MPI ranks of bench/compare's grid. Open MPI 4 and 5 share the ABI of the calls made here.
#define OMPI_SKIP_MPICXX
#define MPICH_SKIP_MPICXX
#include <mpi.h>

#include <array>
#include <cstdio>
#include <cstdlib>

#include "grid/work.h"

namespace skua::bench {
namespace {

// MPI's default error handler ends the job.
class Mpi : public Work {
 public:
  Mpi() { MPI_Init(nullptr, nullptr); }
  ~Mpi() override { MPI_Finalize(); }

  std::string version() const override {
    std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
    int length = 0;
    MPI_Get_library_version(text.data(), &length);
    const std::string all = text.data();
    return all.substr(0, all.find(','));
  }

  void progress() override {
    int found = 0;
    MPI_Iprobe(MPI_ANY_SOURCE, kUnusedTag, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
  }

  void run(const Step& step, Payload& payload) override {
    const int size = step.size;
    const int partner = step.messages[0].peer;
    std::byte* to = payload.destination.data();
    const std::byte* from = payload.source.data() + step.shift;
    if (step.pattern == Pattern::latency) {
      if (partner % 2 == 1) MPI_Send(from, size, MPI_BYTE, partner, 0, MPI_COMM_WORLD);
      MPI_Recv(to, size, MPI_BYTE, partner, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
      if (partner % 2 == 0) MPI_Send(from, size, MPI_BYTE, partner, 0, MPI_COMM_WORLD);
      return;
    }
    const bool halo = step.pattern == Pattern::halo;
    requests_.clear();
    for (std::size_t i = 0; step.receives && i < step.messages.size(); ++i) {
      const Message& message = step.messages[i];
      MPI_Irecv(to + message.to, size, MPI_BYTE, message.peer, i, MPI_COMM_WORLD, &requests_.emplace_back());
    }
    for (std::size_t i = 0; (halo || !step.receives) && i < step.messages.size(); ++i) {
      const Message& message = step.messages[i];
      MPI_Isend(from + message.from, size, MPI_BYTE, message.peer, i, MPI_COMM_WORLD,
                &requests_.emplace_back());
    }
    MPI_Waitall(requests_.size(), requests_.data(), MPI_STATUSES_IGNORE);
    if (halo) return;
    char acknowledgement = 0;
    if (step.receives) {
      MPI_Send(&acknowledgement, 1, MPI_BYTE, partner, 0, MPI_COMM_WORLD);
    } else {
      MPI_Recv(&acknowledgement, 1, MPI_BYTE, partner, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
  }

 private:
  static constexpr int kUnusedTag = 30000;

  std::vector<MPI_Request> requests_;
};

}  // namespace
}  // namespace skua::bench

int main(int argc, char** argv) {
  // The rank chooses its CPUs and its GPU before MPI_Init.
  const char* rank = std::getenv("OMPI_COMM_WORLD_RANK");
  const char* ranks = std::getenv("OMPI_COMM_WORLD_SIZE");
  if (argc != 3 || rank == nullptr || ranks == nullptr) {
    std::fputs("usage: mpirun skua_grid_mpi FOLDER GPU    (bench/compare starts it)\n", stderr);
    return 2;
  }
  return skua::bench::serve({argv[1], argv[2], std::atoi(rank), std::atoi(ranks)},
                            [] { return std::make_unique<skua::bench::Mpi>(); });
}
