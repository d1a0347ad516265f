#pragma once

#include <uct/api/uct.h>

#include <functional>

namespace skua::test {

// For one UCT operation.
struct Completion : uct_completion_t {
  Completion() : uct_completion_t{finish, 1, UCS_OK} {}
  Completion(const Completion&) = delete;
  Completion& operator=(const Completion&) = delete;

  bool done() const { return count == 0; }

  std::function<void()> then;

 private:
  static void finish(uct_completion_t* completion) {
    if (const auto& then = static_cast<Completion*>(completion)->then) then();
  }
};

}  // namespace skua::test
