#include "md/fork.h"

#include <pthread.h>

#include <mutex>

namespace skua::md {
namespace {

unsigned generation = 0;  // changes only in a child, while it has one thread

}  // namespace

ProcessMark::ProcessMark() : generation_(generation) {
  static std::once_flag once;
  std::call_once(once, [] { pthread_atfork(nullptr, nullptr, [] { ++generation; }); });
}

bool ProcessMark::inherited() const { return generation_ != generation; }

}  // namespace skua::md
