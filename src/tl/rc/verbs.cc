#include "tl/rc/verbs.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/log.h"
#include "md/route/plan.h"

namespace skua::rc {
namespace {

constexpr std::size_t kCompletionBytes = 64;

}  // namespace

void Release::report(int outcome) {
  if (const Result<> released = checked(outcome, "releasing a verbs object"); !released) {
    log::report(released.error(), log::Level::warn);
  }
}

Error verbs_failure(const char* call, int error, std::size_t pinned_bytes) {
  Error failure = system_failure(call, error != 0 ? error : EIO);
  // To UCP this status means "try again".
  if (failure.status == UCS_ERR_NO_RESOURCE) failure.status = UCS_ERR_NO_MEMORY;
  if (pinned_bytes == 0 || (error != ENOMEM && error != EPERM)) return failure;
  if (const auto reason = md::explain_memlock(pinned_bytes)) {
    failure.message += fmt::format(": {} [{}] Fix: {}", reason->text, reason->code, reason->fix);
  }
  return failure;
}

Result<> checked(int outcome, const char* call) {
  if (outcome == 0) return {};
  return verbs_failure(call, outcome > 0 ? outcome : errno);
}

Result<> make_nonblocking(int fd) {
  return checked(fcntl(fd, F_SETFL, fcntl(fd, F_GETFL) | O_NONBLOCK), "fcntl");
}

Result<> SignallingQueue::open(ibv_context* context, int entries) {
  SKUA_TRY(adopt(channel_, ibv_create_comp_channel(context), "ibv_create_comp_channel"));
  SKUA_TRY(make_nonblocking(fd()));
  return adopt(cq_, ibv_create_cq(context, entries, nullptr, channel_.get(), 0), "ibv_create_cq",
               entries * kCompletionBytes);
}

Result<> SignallingQueue::rearm() {
  ibv_cq* cq = nullptr;
  void* unused = nullptr;
  while (ibv_get_cq_event(channel_.get(), &cq, &unused) == 0) ibv_ack_cq_events(cq, 1);
  return checked(ibv_req_notify_cq(get(), 0), "ibv_req_notify_cq");
}

Result<PinnedMemory> PinnedMemory::make(ibv_pd* pd, std::size_t size, unsigned access) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  size = (size + page - 1) / page * page;
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return system_failure("mmap", errno);
  PinnedMemory memory;
  memory.pages_ = {static_cast<std::byte*>(pages), Unmap{size}};
  SKUA_TRY(
      adopt(memory.region_, ibv_reg_mr_iova2(pd, pages, size, memory.address(), access), "ibv_reg_mr", size));
  return memory;
}

void PinnedMemory::Unmap::operator()(std::byte* pages) const { munmap(pages, size); }

}  // namespace skua::rc
