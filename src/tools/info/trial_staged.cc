#include <chrono>

#include "tools/info/trials.h"
#include "tools/info/ucp_end.h"
#include "tools/info/ucx_side.h"

namespace skua::info {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr std::size_t kFirstBytes = std::size_t{1} << 20;
constexpr std::size_t kMostBytes = std::size_t{64} << 20;
constexpr Seconds kLongPut{0.05};
constexpr Seconds kMeasuredTime{0.2};

Result<Seconds> timed_put(UcpEnd& initiator, const void* source, std::size_t length) {
  const auto start = Clock::now();
  SKUA_TRY(initiator.put(source, length));
  return Seconds(Clock::now() - start);
}

// Finds a length that suits the wire's speed, and repeats it.
Result<std::size_t> measure(UcpEnd& initiator, const void* source, Trial& trial) {
  SKUA_TRY(initiator.put(source, kFirstBytes));  // connects
  std::size_t length = kFirstBytes;
  for (; length < kMostBytes; length *= 4) {
    const auto time = timed_put(initiator, source, length);
    SKUA_TRY(time);
    if (*time > kLongPut) break;
  }
  Seconds total{};
  double bytes = 0;
  for (; total < kMeasuredTime; bytes += static_cast<double>(length)) {
    const auto time = timed_put(initiator, source, length);
    SKUA_TRY(time);
    total += *time;
  }
  trial.gb_per_s = bytes / total.count() / 1e9;
  return length;
}

Result<> run(Trial& trial, Trial::Outcome& outcome, const Announce& announce) {
  const std::string wire = trial.nic.empty() ? "skua_shm" : "skua_rc";
  announce("setting up staging over " + wire);
  load_plugins();
  const auto context = open_context(fmt::format("{},skua_{}", wire, trial.vendor),
                                    trial.nic.empty() ? "all" : trial.nic, Route::staged);
  SKUA_TRY(context);
  const auto source = GpuBuffer::allocate(trial, kMostBytes);
  SKUA_TRY(source);
  const auto target = GpuBuffer::allocate(trial, kMostBytes);
  SKUA_TRY(target);
  auto wanted = make_pattern(kMostBytes, 1);
  SKUA_TRY(source->copy(md::Direction::to_device, wanted));
  UcpEnd responder(*context, nullptr);
  const auto remote = responder.offer(target->address(), kMostBytes);
  SKUA_TRY(remote);
  UcpEnd initiator(*context, [&] {
    responder.progress();
    return Result<>();
  });
  SKUA_TRY(initiator.connect(*remote));

  outcome = Trial::Outcome::fault;
  announce("staging over " + wire);
  const auto length = measure(initiator, source->address(), trial);
  SKUA_TRY(length);
  std::vector<std::byte> found(*length);
  SKUA_TRY(target->copy(md::Direction::to_host, found));
  SKUA_TRY(compare(found, std::span(wanted).first(*length), "a staged put"));
  outcome = Trial::Outcome::undecided;
  if (bytes_moved(Route::staged) < *length)
    return fail(UCS_ERR_UNSUPPORTED, "UCX did not use {}'s staging", wire);
  outcome = Trial::Outcome::verified;
  return {};
}

}  // namespace

void try_staged(Trial& trial, const Announce& announce) {
  auto outcome = Trial::Outcome::undecided;
  if (const auto done = run(trial, outcome, announce); !done) {
    trial.detail = done.error().message;
    trial.gb_per_s = 0;
  }
  trial.outcome = outcome;
}

}  // namespace skua::info
