#include "base/counters.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "base/log.h"

namespace skua {
namespace {

struct Writers {
  std::mutex mutex;
  std::vector<const Counters*> live;
  std::array<std::uint64_t, kCounterCount> retired{};
};

Writers& writers() {
  static auto& all = *new Writers;  // outlives every exit handler
  return all;
}

void log_summary() {
  const auto totals = Counters::totals();
  const auto total = [&](Counter counter) { return totals[static_cast<std::size_t>(counter)]; };
  log::print(fmt::format("skua bytes: dmabuf={} peermem={} staged={} host={} ipc={} relay={}",
                         total(Counter::dmabuf_bytes), total(Counter::peermem_bytes),
                         total(Counter::staged_bytes), total(Counter::host_bytes), total(Counter::ipc_bytes),
                         total(Counter::relay_bytes)));
  log::print(fmt::format("skua staged for peers: bytes={}", total(Counter::served_bytes)));
  log::print(fmt::format("skua memory: registrations={} cache_hits={} downgrades={}",
                         total(Counter::registrations), total(Counter::cache_hits),
                         total(Counter::downgrades)));
}

}  // namespace

Counters::Counters() {
  const std::lock_guard lock(writers().mutex);
  writers().live.push_back(this);
}

Counters::~Counters() {
  Writers& all = writers();
  const std::lock_guard lock(all.mutex);
  for (std::size_t i = 0; i < kCounterCount; ++i)
    all.retired[i] += values_[i].load(std::memory_order_relaxed);
  std::erase(all.live, this);
}

std::array<std::uint64_t, kCounterCount> Counters::totals() {
  Writers& all = writers();
  const std::lock_guard lock(all.mutex);
  auto sums = all.retired;
  for (const Counters* writer : all.live) {
    for (std::size_t i = 0; i < kCounterCount; ++i)
      sums[i] += writer->values_[i].load(std::memory_order_relaxed);
  }
  return sums;
}

void Counters::report_at_exit() {
  static std::once_flag once;
  static const pid_t owner = getpid();  // a forked child must not report its parent's work
  std::call_once(once, [] {
    std::atexit([] {
      if (getpid() == owner) log_summary();
    });
  });
}

}  // namespace skua

void skua_core_read_counters(std::uint64_t* values, std::size_t count) noexcept {
  const auto totals = skua::Counters::totals();
  std::copy_n(totals.begin(), std::min(count, totals.size()), values);
}
