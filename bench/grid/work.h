#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "grid/payload.h"
#include "grid/team.h"

namespace skua::bench {

enum class Pattern : std::uint8_t {
  latency,    // ranks 2n and 2n + 1 exchange one message in turn
  bandwidth,  // rank 2n sends a window of messages to 2n + 1, which acknowledges it
  halo,       // every rank exchanges six messages with its neighbours on a periodic grid
  kv_read,    // rank 0 gets scattered blocks from rank 1
  kv_write,   // or puts them
  allreduce,  // a sum of floats
};

Pattern pattern_named(std::string_view name);

// One iteration. Every rank has the same offsets.
struct Step {
  Step(Pattern pattern, std::size_t size, std::size_t count, const Team& team);

  Pattern pattern;
  std::size_t size;
  std::vector<Message> messages;
  bool receives = true;
  std::size_t shift = 0;
};

// A way to carry out steps.
class Work {
 public:
  virtual ~Work() = default;

  virtual std::string version() const = 0;
  virtual void progress() {}

  // All ranks call these together. A payload lives from attach() until the barrier after detach().
  virtual void connect(Team&, Kernel*) {}
  virtual void disconnect() {}
  virtual void attach(Payload& payload, Team& team) { payload.fill_source(team.rank(), {}); }
  virtual void detach() {}
  virtual void run(const Step& step, Payload& payload) = 0;

  virtual void check(const Step& step, const Payload& payload) const {
    if (step.receives) payload.check(step.messages, step.size, step.shift, {});
  }
};

// `folder` holds bench/compare's socket, and the ranks' shared file. `gpu` is none or cuda, or
// cuda-kernels where the GPU can fill and check the buffers.
struct Placement {
  std::string folder;
  std::string gpu;
  int rank = 0;
  int ranks = 0;
};

// A rank's main function: it takes samples as bench/compare asks for them.
int serve(const Placement& placement, const std::function<std::unique_ptr<Work>()>& start);

std::unique_ptr<Work> start_kv();
std::unique_ptr<Work> start_limit();

}  // namespace skua::bench
