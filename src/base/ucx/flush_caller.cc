#include "base/ucx/flush_caller.h"

#include <dlfcn.h>
#include <execinfo.h>

#include <array>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>

namespace skua::ucx {
namespace {

// What a return address says about the caller, if anything.
std::optional<FlushCaller> look_up(void* address) {
  Dl_info found{};
  if (dladdr(address, &found) == 0 || found.dli_sname == nullptr) return {};
  const std::string_view function = found.dli_sname;
  if (function == "ucp_worker_progress") return FlushCaller::progress;
  if (function == "ucp_worker_fence") return FlushCaller::fence;
  for (const std::string_view call : {"ucp_worker_flush_nb", "ucp_ep_flush_nb", "ucp_ep_close_nb"}) {
    if (function.starts_with(call)) return FlushCaller::application;
  }
  return {};
}

// dladdr() searches a whole symbol table.
std::optional<FlushCaller> look_up_once(void* address) {
  static std::mutex mutex;
  static auto& known = *new std::map<void*, std::optional<FlushCaller>>;  // outlives every exit handler
  std::unique_lock lock(mutex);
  if (const auto entry = known.find(address); entry != known.end()) return entry->second;
  lock.unlock();  // dladdr() takes the loader's
  const auto caller = look_up(address);
  lock.lock();
  return known[address] = caller;
}

}  // namespace

FlushCaller flush_caller() {
  std::array<void*, 24> addresses{};
  const int depth = backtrace(addresses.data(), addresses.size());
  FlushCaller caller = FlushCaller::application;
  // A fence progresses the worker, and a callback under either may start a flush of its own.
  for (void* address : std::span(addresses).first(depth)) {
    const auto found = look_up_once(address);
    if (found == FlushCaller::application) break;
    if (found == FlushCaller::fence) return FlushCaller::fence;
    caller = found.value_or(caller);
  }
  return caller;
}

}  // namespace skua::ucx
