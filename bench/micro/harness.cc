#include "micro/harness.h"

#include <sys/resource.h>

#include <cstdio>
#include <vector>

#include "md/gpu/vendors.h"
#include "transport/side.h"

namespace skua::micro {
namespace {

std::string prepared_name;
Loop prepared_loop;
bool any_failed = false;

// The vendors come with the plugins, as they do in an application.
std::vector<Gpu> find_gpus() {
  uct_component_h* components = nullptr;
  unsigned count = 0;
  bench::require(uct_query_components(&components, &count), "loading UCX's modules");
  uct_release_component_list(components);
  expect(!md::vendors().empty(), "skua's plugins are not loaded; run this through contrib/with-build");

  std::vector<Gpu> gpus;
  for (const md::Vendor* vendor : md::vendors()) {
    const auto& runtime = md::runtime_of(*vendor);
    const auto memory = bench::memory_named(vendor->name);
    if (!runtime) {
      leave_out(vendor->name, runtime.error().message);
    } else if (!memory || bench::device_count(*memory) == 0) {
      leave_out(vendor->name, "the library that applications allocate with is missing");
    } else {
      const md::Device& device = (*runtime)->devices().front();
      benchmark::AddCustomContext(vendor->name, device.name + ", driver " + (*runtime)->driver_version());
      gpus.push_back({*memory, **runtime, device});
    }
  }
  return gpus;
}

// Hundreds of peers live in this one process.
void allow_most_descriptors() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

void add(const std::string& name, std::function<Loop()> prepare) {
  const auto run = [name, prepare = std::move(prepare)](State& state) {
    try {
      if (prepared_name != name) {
        prepared_name.clear();
        prepared_loop = nullptr;
        prepared_loop = prepare();
        prepared_name = name;
      }
      prepared_loop(state);
    } catch (const std::exception& failure) {
      any_failed = true;
      prepared_name.clear();
      state.SkipWithError(failure.what());
    }
  };
  benchmark::RegisterBenchmark(name.c_str(), run)->UseRealTime();
}

void leave_out(const std::string& name, const std::string& why) {
  benchmark::AddCustomContext("left out " + name, why);
}

md::Allocation allocation_of(const Buffer& buffer) {
  const auto allocation = md::classify(buffer.data());
  if (!allocation) throw std::runtime_error("GPU memory was taken for the host's");
  return *allocation;
}

}  // namespace skua::micro

int main(int argc, char** argv) try {
  using namespace skua::micro;
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  allow_most_descriptors();
  const std::vector<Gpu> gpus = find_gpus();
  add_runtime_benchmarks(gpus);
  add_cache_benchmarks(gpus);
  add_staging_benchmarks(gpus);
  add_detection_benchmarks(gpus);
  add_idle_benchmarks();
  const std::size_t matched = benchmark::RunSpecifiedBenchmarks();
  prepared_loop = nullptr;
  benchmark::Shutdown();
  return matched == 0 || any_failed ? 1 : 0;
} catch (const std::exception& failure) {
  std::fprintf(stderr, "skua_micro: %s\n", failure.what());
  return 1;
}
