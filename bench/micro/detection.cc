// Collecting this host's facts, which a process does at most once, and deciding a route from them.
#include "md/route/decision.h"
#include "md/route/plan.h"
#include "micro/harness.h"

namespace skua::micro {
namespace {

void kernel_facts(State& state) {
  for (auto _ : state) {
    auto root = host::Root::live();
    benchmark::DoNotOptimize(host::collect_kernel(root, ""));
  }
}

void machine_facts(State& state) {
  for (auto _ : state) {
    auto root = host::Root::live();
    benchmark::DoNotOptimize(host::collect_machine(root, md::gpu_families()));
  }
}

// A made-up file of a real one's size. The answer is at the end, so all of it is read.
template <class Facts>
class Parse {
 public:
  using Parser = Result<Facts> (*)(const host::Input&);

  Parse(Parser parser, const char* line, std::size_t size, Facts facts)
      : parser_(parser), facts_(std::move(facts)) {
    for (std::size_t number = 0; text_.size() < size; ++number)
      text_ += fmt::format(fmt::runtime(line), number);
    text_ += to_text(facts_);
  }

  void operator()(State& state) const {
    for (auto _ : state) expect(must(parser_(host::input_of(text_))) == facts_, "the file was misread");
    state.SetBytesProcessed(state.iterations() * std::ssize(text_));
  }

 private:
  Parser parser_;
  Facts facts_;
  std::string text_;
};

struct Plan {
  explicit Plan(Memory memory) : buffer(memory, 1), allocation(allocation_of(buffer)) { plan(); }

  void plan() const { expect(!md::plan_routes(settings, allocation, {"", true}).routes.empty(), "no route"); }
  void operator()(State& state) const {
    for (auto _ : state) plan();
  }

  Settings settings;
  Buffer buffer;
  md::Allocation allocation;
};

}  // namespace

void add_detection_benchmarks(std::span<const Gpu> gpus) {
  add("detection/kernel", [] { return kernel_facts; });
  add("detection/machine", [] { return machine_facts; });
  add_case<Parse<host::KernelConfig>>("detection/config/256K", host::parse_kernel_config,
                                      "CONFIG_SOME_DRIVER_{}=m\n", 256 << 10,
                                      host::KernelConfig{"", true, host::State::yes});
  add_case<Parse<host::KernelSymbols>>("detection/kallsyms/30M", host::parse_kernel_symbols,
                                       "{0:016x} t some_kernel_function_{0}\n", 30 << 20,
                                       host::KernelSymbols{true, true});
  for (const Gpu& gpu : gpus)
    add_case<Plan>(fmt::format("detection/route/{}", name_of(gpu.memory)), gpu.memory);
}

}  // namespace skua::micro
