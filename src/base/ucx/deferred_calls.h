#pragma once

#include <uct/api/uct.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <vector>

namespace skua::ucx {

class Interface;

// Calls into the user's code that came up where none may run, kept for the worker's next progress call.
class DeferredCalls {
 public:
  // While it lives, `interface` delivers its messages to `calls`, and this thread its completions.
  class Scope {
   public:
    Scope(DeferredCalls& calls, Interface& interface);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    Interface& interface_;
  };

  [[gnu::cold]] void add_message(std::uint8_t id, const void* data, std::size_t length);
  void add_completion(uct_completion_t* completion, ucs_status_t status) {
    completions_.push_back({completion, status});
  }

  // Each may be called from the calls that it runs.
  unsigned run(Interface& interface);
  unsigned run_completions();

  bool empty() const { return messages_.empty() && completions_.empty(); }
  bool has_completions() const { return !completions_.empty(); }
  std::size_t message_bytes() const { return message_bytes_; }

 private:
  struct Message {
    std::uint8_t id;
    std::vector<std::byte> bytes;
  };
  struct Completion {
    uct_completion_t* completion;
    ucs_status_t status;
  };

  std::deque<Message> messages_;
  std::deque<Completion> completions_;
  std::size_t message_bytes_ = 0;
};

// Counts one operation of `completion`, which may be null, as finished.
void complete(uct_completion_t* completion, ucs_status_t status);

}  // namespace skua::ucx
