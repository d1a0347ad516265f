// A step's copies within each rank's own buffers, by one driver call and with no transport.
#include <stdexcept>

#include "grid/work.h"

namespace skua::bench {
namespace {

class Limit : public Work {
 public:
  std::string version() const override { return ""; }

  void connect(Team& team, Kernel* kernel) override {
    if (kernel == nullptr) throw std::runtime_error("the limit takes a GPU that runs kernels");
    team_ = &team;
    kernel_ = kernel;
  }

  void attach(Payload& payload, Team&) override { payload.fill_source(0, {}); }

  void run(const Step& step, Payload& payload) override {
    const bool in_turn = step.pattern == Pattern::latency;
    const bool first = team_->rank() % 2 == 0;
    if (in_turn && !first) team_->wait_for_notice();
    if (step.receives)
      kernel_->copy(payload.destination, payload.source, step.messages, step.size, step.shift);
    if (in_turn) team_->notify(team_->rank() ^ 1);
    if (in_turn && first) team_->wait_for_notice();
    if (step.pattern == Pattern::halo) team_->barrier();
  }

  void check(const Step& step, const Payload& payload) const override {
    Step local = step;
    for (Message& message : local.messages) message.peer = 0;
    Work::check(local, payload);
  }

 private:
  Team* team_ = nullptr;
  Kernel* kernel_ = nullptr;
};

}  // namespace

std::unique_ptr<Work> start_limit() { return std::make_unique<Limit>(); }

}  // namespace skua::bench
