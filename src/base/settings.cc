#include "base/settings.h"

#include <ucs/config/parser.h>

#include <algorithm>
#include <cstddef>
#include <mutex>
#include <string_view>

#include "base/log.h"

namespace skua {
namespace {

constexpr std::size_t kLeastStageBytes = std::size_t{64} << 10;
constexpr std::size_t kMostStageBytes = std::size_t{2} << 30;

struct Raw {
  char* routes;
  char* kernel_config;
  int force_dmabuf;
  std::size_t stage_bytes;
  std::size_t relay_bytes;
  std::size_t ipc_mappings;
  int responder_thread;
  int copy_kernel;
  char* shm_dir;
  int stats;
};

ucs_config_field_t table[] = {
    {"ROUTES", "ipc,relay,dmabuf,peermem,staged",
     "The routes that GPU buffers may take, in order of preference: ipc, relay, dmabuf, peermem, staged.\n"
     "Without staged, a put, get or rendezvous that cannot go zero-copy fails with the cause.",
     offsetof(Raw, routes), UCS_CONFIG_TYPE_STRING},
    {"KERNEL_CONFIG", "", "A kernel config file (plain or gzip) that outranks all others.",
     offsetof(Raw, kernel_config), UCS_CONFIG_TYPE_STRING},
    {"FORCE_DMABUF", "n",
     "Try dma-buf even where the host's facts rule it out. amdgpu may then move the buffer\n"
     "to host memory without saying so.",
     offsetof(Raw, force_dmabuf), UCS_CONFIG_TYPE_BOOL},
    {"STAGE_BYTES", "32M",
     "Staging memory per worker (64K to 2G), whatever the message size or number of peers.",
     offsetof(Raw, stage_bytes), UCS_CONFIG_TYPE_MEMUNITS},
    {"RELAY_BYTES", "64M", "GPU memory per worker for the relay route (1M to 2G).",
     offsetof(Raw, relay_bytes), UCS_CONFIG_TYPE_MEMUNITS},
    {"IPC_MAPPINGS", "8192", "The most mappings of peers' allocations that a worker keeps.",
     offsetof(Raw, ipc_mappings), UCS_CONFIG_TYPE_ULUNITS},
    {"RESPONDER_THREAD", "y", "Serve peers from a thread while the worker does not progress.",
     offsetof(Raw, responder_thread), UCS_CONFIG_TYPE_BOOL},
    {"COPY_KERNEL", "y", "Move a batch of GPU copies with one kernel.", offsetof(Raw, copy_kernel),
     UCS_CONFIG_TYPE_BOOL},
    {"SHM_DIR", "", "A folder through which processes in different containers meet.", offsetof(Raw, shm_dir),
     UCS_CONFIG_TYPE_STRING},
    {"STATS", "n", "At exit, log the bytes carried on each route and the other counters.",
     offsetof(Raw, stats), UCS_CONFIG_TYPE_BOOL},
    {}};

ucs_config_global_list_entry_t entry = [] {
  ucs_config_global_list_entry_t made{};
  made.name = "skua";
  made.prefix = "SKUA_";
  made.table = table;
  made.size = sizeof(Raw);
  return made;
}();

Result<std::vector<Route>> parse_routes(std::string_view text) {
  constexpr Route choices[] = {Route::ipc, Route::relay, Route::dmabuf, Route::peermem, Route::staged};
  std::vector<Route> routes;
  for (std::size_t start = 0; start <= text.size();) {
    const std::string_view word = text.substr(start, text.find(',', start) - start);
    start += word.size() + 1;
    const auto* route = std::ranges::find_if(choices, [&](Route choice) { return word == name_of(choice); });
    if (route == std::end(choices)) {
      return fail(UCS_ERR_INVALID_PARAM,
                  "UCX_SKUA_ROUTES={}: '{}' is no route; give a comma-separated list of ipc, relay, dmabuf, "
                  "peermem, staged",
                  text, word);
    }
    if (std::ranges::find(routes, *route) == routes.end()) routes.push_back(*route);
  }
  return routes;
}

Result<Settings> validate(const Raw& raw) {
  auto routes = parse_routes(raw.routes);
  SKUA_TRY(routes);
  if (raw.stage_bytes < kLeastStageBytes || raw.stage_bytes > kMostStageBytes) {
    return fail(UCS_ERR_INVALID_PARAM, "UCX_SKUA_STAGE_BYTES is out of range; give a size from 64K to 2G");
  }
  if (raw.relay_bytes < (1 << 20) || raw.relay_bytes > kMostStageBytes) {
    return fail(UCS_ERR_INVALID_PARAM, "UCX_SKUA_RELAY_BYTES is out of range; give a size from 1M to 2G");
  }
  return Settings{std::move(*routes), raw.kernel_config, raw.force_dmabuf != 0,     raw.stage_bytes,
                  raw.relay_bytes,    raw.ipc_mappings,  raw.responder_thread != 0, raw.copy_kernel != 0,
                  raw.shm_dir,        raw.stats != 0};
}

}  // namespace

bool Settings::allows(Route route) const { return std::ranges::find(routes, route) != routes.end(); }

Settings Settings::read() {
  Raw raw{};
  const ucs_status_t status = ucs_config_parser_fill_opts(&raw, &entry, UCS_DEFAULT_ENV_PREFIX, 0);
  if (status != UCS_OK) return {};
  auto settings = validate(raw);
  ucs_config_parser_release_opts(&raw, table);
  if (settings) return *settings;
  if (log::first_time(settings.error().message)) log::report(settings.error(), log::Level::warn);
  return {};
}

void Settings::publish() {
  static std::once_flag once;
  std::call_once(once, [] { ucs_list_add_tail(&ucs_config_global_list, &entry.list); });
}

}  // namespace skua
