#include "base/ucx/deferred_calls.h"

#include "base/ucx/interface.h"

namespace skua::ucx {
namespace {

thread_local DeferredCalls* deferred_here = nullptr;

}  // namespace

DeferredCalls::Scope::Scope(DeferredCalls& calls, Interface& interface) : interface_(interface) {
  deferred_here = &calls;
  interface.defer_messages_to(&calls);
}

DeferredCalls::Scope::~Scope() {
  deferred_here = nullptr;
  interface_.defer_messages_to(nullptr);
}

void DeferredCalls::add_message(std::uint8_t id, const void* data, std::size_t length) {
  const auto* bytes = static_cast<const std::byte*>(data);
  messages_.push_back({id, {bytes, bytes + length}});
  message_bytes_ += sizeof(Message) + length;
}

unsigned DeferredCalls::run(Interface& interface) {
  unsigned count = run_completions();
  for (; !messages_.empty(); ++count) {
    Message message = std::move(messages_.front());
    messages_.pop_front();
    message_bytes_ -= sizeof(Message) + message.bytes.size();
    interface.deliver(message.id, message.bytes.data(), message.bytes.size());
  }
  return count;
}

unsigned DeferredCalls::run_completions() {
  unsigned count = 0;
  for (; !completions_.empty(); ++count) {
    const Completion first = completions_.front();
    completions_.pop_front();
    complete(first.completion, first.status);
  }
  return count;
}

void complete(uct_completion_t* completion, ucs_status_t status) {
  if (completion == nullptr) return;
  if (deferred_here != nullptr) return deferred_here->add_completion(completion, status);
  uct_completion_update_status(completion, status);
  if (--completion->count == 0) completion->func(completion);
}

}  // namespace skua::ucx
