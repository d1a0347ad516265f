// The ranks of bench/compare's all-reduce: UCC, on its UCP transport alone.
#include <ucc/api/ucc.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>

#include "grid/work.h"

namespace skua::bench {
namespace {

// Floats from 2^23 on are whole numbers that count up with their bits. So where rank r adds 2r to a word
// that both ranks have, the exact sum is that word plus 1, with the next exponent.
constexpr std::uint64_t kBothHalves = 0x100000001;
constexpr std::uint64_t kMask = 0x3ffffc * kBothHalves;
constexpr Words kSum{kMask, 0x4b800001 * kBothHalves};

Words term_of(std::uint64_t rank) { return {kMask, (0x4b000000 + 2 * rank) * kBothHalves}; }

void require(ucc_status_t status, const char* call) {
  if (status != UCC_OK) throw std::runtime_error(std::string(call) + ": " + ucc_status_string(status));
}

ucc_oob_coll_t exchange_through(Team& team) {
  ucc_oob_coll_t exchange{};
  exchange.allgather = [](void* mine, void* all, std::size_t size, void* team, void** request) {
    auto* next = static_cast<std::byte*>(all);
    for (const auto& part : static_cast<Team*>(team)->allgather({static_cast<std::byte*>(mine), size}))
      next = std::ranges::copy(part, next).out;
    *request = team;
    return UCC_OK;
  };
  exchange.req_test = exchange.req_free = [](void*) { return UCC_OK; };
  exchange.coll_info = &team;
  exchange.n_oob_eps = team.size();
  exchange.oob_ep = team.rank();
  return exchange;
}

class Ucc : public Work {
 public:
  std::string version() const override { return std::string("UCC ") + ucc_get_version_string(); }

  void progress() override {
    if (connected_) ucc_context_progress(context_);
  }

  void connect(Team& team, Kernel*) override {
    ucc_lib_config_h library_config = nullptr;
    require(ucc_lib_config_read(nullptr, nullptr, &library_config), "ucc_lib_config_read");
    ucc_lib_params_t library{};
    library.mask = UCC_LIB_PARAM_FIELD_THREAD_MODE;
    library.thread_mode = UCC_THREAD_SINGLE;
    require(ucc_init(&library, library_config, &library_), "ucc_init");
    ucc_lib_config_release(library_config);

    ucc_context_config_h context_config = nullptr;
    require(ucc_context_config_read(library_, nullptr, &context_config), "ucc_context_config_read");
    ucc_context_params_t context{};
    context.mask = UCC_CONTEXT_PARAM_FIELD_OOB;
    context.oob = exchange_through(team);
    require(ucc_context_create(library_, &context, context_config, &context_), "ucc_context_create");
    ucc_context_config_release(context_config);

    ucc_team_params_t params{};
    params.mask = UCC_TEAM_PARAM_FIELD_OOB;
    params.oob = exchange_through(team);
    require(ucc_team_create_post(&context_, 1, &params, &team_), "ucc_team_create_post");
    require(wait([&] { return ucc_team_create_test(team_); }), "ucc_team_create_test");
    connected_ = true;
  }

  void disconnect() override {
    connected_ = false;
    wait([&] { return ucc_team_destroy(team_); });
    ucc_context_destroy(context_);
    ucc_finalize(library_);
  }

  void attach(Payload& payload, Team& team) override { payload.fill_source(0, term_of(team.rank())); }

  void run(const Step& step, Payload& payload) override {
    const Memory memory = payload.source.memory();
    const ucc_memory_type_t gpu =
        memory == Memory::cuda_managed ? UCC_MEMORY_TYPE_CUDA_MANAGED : UCC_MEMORY_TYPE_CUDA;
    ucc_coll_args_t args{};
    args.coll_type = UCC_COLL_TYPE_ALLREDUCE;
    args.op = UCC_OP_SUM;
    args.src.info = args.dst.info = {payload.destination.data(), step.size / sizeof(float), UCC_DT_FLOAT32,
                                     is_host(memory) ? UCC_MEMORY_TYPE_HOST : gpu};
    args.src.info.buffer = payload.source.data() + step.shift;
    ucc_coll_req_h request = nullptr;
    require(ucc_collective_init(&args, &request, team_), "ucc_collective_init");
    require(ucc_collective_post(request), "ucc_collective_post");
    require(wait([&] { return ucc_collective_test(request); }), "the all-reduce");
    ucc_collective_finalize(request);
  }

  void check(const Step& step, const Payload& payload) const override {
    const Message sum{0, 0, 0};
    payload.check({&sum, 1}, step.size, step.shift, kSum);
  }

 private:
  template <class Test>
  ucc_status_t wait(Test test) {
    ucc_status_t status = test();
    for (; status > UCC_OK; status = test()) ucc_context_progress(context_);
    return status;
  }

  ucc_lib_h library_ = nullptr;
  ucc_context_h context_ = nullptr;
  ucc_team_h team_ = nullptr;
  bool connected_ = false;
};

}  // namespace
}  // namespace skua::bench

int main(int argc, char** argv) {
  if (argc != 5 || std::atoi(argv[4]) != 2) {
    std::fputs("usage: skua_grid_ucc FOLDER GPU RANK 2    (bench/compare starts it)\n", stderr);
    return 2;
  }
  return skua::bench::serve({argv[1], argv[2], std::atoi(argv[3]), 2},
                            [] { return std::make_unique<skua::bench::Ucc>(); });
}
