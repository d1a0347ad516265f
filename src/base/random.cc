#include "base/random.h"

#include <pthread.h>
#include <sys/random.h>

#include <array>
#include <chrono>
#include <cstddef>
#include <random>

namespace skua {
namespace {

thread_local std::array<std::uint64_t, 32> batch;
thread_local std::size_t left = 0;

void refill() {
  // A child must not hand out what its parent will.
  [[maybe_unused]] static const int forgets_on_fork = pthread_atfork(nullptr, nullptr, [] { left = 0; });
  if (getrandom(batch.data(), sizeof batch, GRND_NONBLOCK) != sizeof batch) {
    // Denied, or too early after boot: still unique, though easier to guess.
    std::mt19937_64 generator(std::chrono::steady_clock::now().time_since_epoch().count() ^ batch[0] ^
                              reinterpret_cast<std::uintptr_t>(&batch));
    for (std::uint64_t& bits : batch) bits = generator();
  }
  left = batch.size();
}

}  // namespace

std::uint64_t random_bits() {
  if (left == 0) refill();
  return batch[--left];
}

}  // namespace skua
