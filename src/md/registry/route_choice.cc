#include "md/registry/route_choice.h"

#include <sys/eventfd.h>
#include <uct/api/uct.h>

#include <cerrno>

#include "base/file_descriptor.h"
#include "md/route/decision.h"

namespace skua::md {
namespace {

using Registered = Result<std::unique_ptr<NicMemory>>;

Registered register_by(Route route, const Allocation& allocation, Range range, std::uint64_t rights,
                       Nic& nic) {
  if (route != Route::host) SKUA_TRY(allocation.runtime->prepare_for_rdma(allocation));
  // A writer may have to read behind its bytes, and UCP registers a rendezvous buffer for writes only.
  if (route != Route::host && (rights & UCT_MD_MEM_ACCESS_REMOTE_PUT) != 0)
    rights |= UCT_MD_MEM_ACCESS_REMOTE_GET;
  if (route != Route::dmabuf) return nic.register_pointer(range.begin, range.length(), rights);
  const auto dmabuf = allocation.runtime->export_dmabuf(allocation, range.begin, range.length());
  // A driver's error does not tell that it found no descriptor.
  if (!dmabuf && !FileDescriptor(eventfd(0, EFD_CLOEXEC)))
    return system_failure("exporting a dma-buf", errno);
  SKUA_TRY(dmabuf);
  return nic.register_dmabuf(**dmabuf, range.begin, range.length(), rights);
}

// The whole range, or each VMM chunk of it where a dma-buf holds only one.
Result<std::vector<Binding::Chunk>> register_all(Route route, const Binding& binding, Nic& nic) {
  std::optional allocation = binding.access.allocation;
  const bool by_chunk = route == Route::dmabuf && !allocation->runtime->exports_across_chunks();
  std::vector<Binding::Chunk> chunks;
  for (Range range = by_chunk ? binding.piece_at(binding.range.begin) : binding.range; allocation;) {
    Registered memory = register_by(route, *allocation, range, binding.access.rights, nic);
    SKUA_TRY(memory);
    chunks.push_back({range, std::move(*memory)});
    if (range.end == binding.range.end) return chunks;
    range = binding.piece_at(range.end);
    allocation = allocation->runtime->classify(reinterpret_cast<const void*>(range.begin));
  }
  return fail(UCS_ERR_INVALID_ADDR, "a VMM chunk is no longer mapped");
}

Reason explain_host_refusal(const Binding& binding, const Error& error) {
  if (error.system_error == ENOMEM || error.system_error == EPERM) {
    if (auto reason = explain_memlock(binding.range.length())) return *reason;
  }
  return cannot("host-registration-failed", "the NIC refused host memory: " + error.message,
                "Use ordinary anonymous memory; the NIC cannot pin every mapping of a file or a device.");
}

bool try_direct(Route route, Binding& binding, Nic& nic, const std::function<bool()>& make_room) {
  auto memory = register_all(route, binding, nic);
  // Drivers report a full BAR under many names, so any failure earns a second try.
  if (!memory && make_room()) memory = register_all(route, binding, nic);

  Access& access = binding.access;
  if (!memory) {
    const Error& error = memory.error();
    binding.lacked_room |= error.system_error == ENOMEM || error.status == UCS_ERR_NO_MEMORY;
    binding.reasons.push_back(binding.is_gpu()
                                  ? explain_refusal(route, access.allocation, nic.answers(), error)
                                  : explain_host_refusal(binding, error));
    return false;
  }
  binding.chunks = std::move(*memory);
  access.route = route;
  access.direct = binding.chunks.size() == 1;
  access.by_chunk = !access.direct;
  access.local_key = binding.chunks.front().memory->local_key;
  access.remote_key = binding.chunks.front().memory->remote_key;
  access.needs_flush =
      binding.chunks.front().memory->needs_flush ||
      (binding.is_gpu() &&
       access.allocation.runtime->devices()[access.allocation.device].rdma_writes_need_flush);
  return true;
}

Error refusal_of(const Binding& binding, const Nic* nic) {
  std::string causes = nic == nullptr ? " This wire has no other route." : "";
  for (const Reason& reason : binding.reasons) causes += fmt::format(" {} [{}]", reason.text, reason.code);
  return fail(UCS_ERR_UNSUPPORTED, "a buffer cannot go zero-copy, and UCX_SKUA_ROUTES leaves out staged.{}",
              causes);
}

}  // namespace

void choose_route(Binding& binding, const Settings& settings, Nic* nic,
                  const std::function<bool()>& make_room) {
  if (!binding.is_gpu()) {
    if (nic == nullptr || try_direct(Route::host, binding, *nic, make_room)) return;
  } else if (nic != nullptr) {
    RoutePlan plan = plan_routes(settings, binding.access.allocation, nic->answers());
    binding.reasons = std::move(plan.reasons);
    for (const Route route : plan.routes) {
      if (route == Route::staged) break;
      if (!try_direct(route, binding, *nic, make_room)) continue;
      binding.reasons.clear();  // zero-copy by a later route is no downgrade
      note_registration(route, binding.access.allocation);
      return;
    }
    drop_futile_advice(binding.reasons);
  }
  if (binding.is_gpu()) binding.access.route = Route::staged;
  const bool may_be_mapped =
      nic == nullptr && binding.is_gpu() && (settings.allows(Route::ipc) || settings.allows(Route::relay));
  if (!settings.allows(Route::staged) && !may_be_mapped) binding.refusal = refusal_of(binding, nic);
}

}  // namespace skua::md
