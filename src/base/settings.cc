#include "base/settings.h"

#include <strings.h>

#include <algorithm>
#include <mutex>

#include "base/setting_table.h"

namespace skua {
namespace {

constexpr std::size_t kKiB = 1024;
constexpr std::size_t kMiB = kKiB * kKiB;
constexpr std::size_t kGiB = kKiB * kMiB;

std::optional<std::vector<Route>> parse_routes(const std::string& text) {
  const std::vector<Route> choices = Settings().routes;
  std::vector<Route> routes;
  for (std::size_t start = 0, end = 0; start < text.size(); start = end + 1) {
    end = std::min(text.find(',', start), text.size());
    const std::string word = unquoted(text.substr(start, end - start));
    if (word.empty()) continue;
    const auto route = std::ranges::find_if(
        choices, [&](Route choice) { return strcasecmp(word.c_str(), name_of(choice)) == 0; });
    if (route == choices.end()) return std::nullopt;
    if (std::ranges::count(routes, *route) == 0) routes.push_back(*route);
  }
  return routes.empty() ? std::nullopt : std::optional(routes);
}

// Processes with different working folders must mean the same one.
std::optional<std::string> parse_absolute_path(const std::string& text) {
  return text.empty() || text.front() == '/' ? std::optional(text) : std::nullopt;
}

}  // namespace

const SettingTable<Settings>& shared_settings() {
  static const auto& table = *new SettingTable<Settings>{
      {"ROUTES", "ipc,relay,dmabuf,peermem,staged", &Settings::routes,
       Syntax<std::vector<Route>>{"a comma-separated list of ipc, relay, dmabuf, peermem, staged",
                                  parse_routes},
       "The routes that GPU buffers may take: ipc and relay within a host, dmabuf and peermem\n"
       "through a NIC in the order given, and staged anywhere. Without staged, a put, get or\n"
       "rendezvous that no other route can carry fails with the cause."},
      {"KERNEL_CONFIG", "", &Settings::kernel_config, syntax::path(),
       "A kernel config file (plain or gzip) that outranks all others."},
      {"FORCE_DMABUF", "n", &Settings::force_dmabuf, syntax::boolean(),
       "Try dma-buf even where the host's facts rule it out. amdgpu may then move the buffer\n"
       "to host memory without saying so."},
      {"STAGE_BYTES", "32M", &Settings::stage_bytes, syntax::bytes(64 * kKiB, 2 * kGiB),
       "Pinned host memory per worker for staging, whatever the message size or number of peers."},
      {"RELAY_BYTES", "64M", &Settings::relay_bytes, syntax::bytes(kMiB, 2 * kGiB),
       "GPU memory per worker for the relay route, whatever the message size or number of peers.\n"
       "It is allocated at first use."},
      {"IPC_MAPPINGS", "8192", &Settings::ipc_mappings, syntax::number(1, 1000000),
       "The most mappings of peers' GPU allocations that a worker keeps."},
      {"RESPONDER_THREAD", "y", &Settings::responder_thread, syntax::boolean(),
       "Serve peers' puts and gets from a thread while the worker does not progress."},
      {"COPY_KERNEL", "y", &Settings::copy_kernel, syntax::boolean(),
       "Move a batch of GPU copies with one kernel, where that is faster than the driver's copies."},
      {"SHM_DIR", "", &Settings::shm_dir, Syntax<std::string>{"an absolute path", parse_absolute_path},
       "A folder that containers share. skua_shm joins the processes of one host that name the\n"
       "same folder, whatever their network, PID and IPC namespaces."},
      {"RUN", "n", &Settings::under_run, syntax::boolean(),
       "Set by skua_run. UCX_IB_GPU_DIRECT_RDMA then defaults to no where skua_rc has a NIC, and\n"
       "skua_shm serves the atomics on host memory that would wait for the target to progress."},
      {"STATS", "n", &Settings::stats, syntax::boolean(),
       "At exit, log the bytes carried on each route and the other counters."}};
  return table;
}

bool Settings::allows(Route route) const { return std::ranges::find(routes, route) != routes.end(); }

Settings Settings::read() { return shared_settings().read(); }

void Settings::publish() {
  static auto entry = SettingFields::entry("skua", {&shared_settings()});
  static std::once_flag once;
  std::call_once(once, [] { ucs_list_add_tail(&ucs_config_global_list, &entry.list); });
}

}  // namespace skua
