#include "base/fork.h"

#include <pthread.h>

#include <mutex>

namespace skua {

unsigned ProcessMark::current_generation = 0;

ProcessMark::ProcessMark() : generation_(current_generation) {
  static std::once_flag once;
  std::call_once(once, [] { pthread_atfork(nullptr, nullptr, [] { ++current_generation; }); });
}

}  // namespace skua
