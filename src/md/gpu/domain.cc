#include "md/gpu/domain.h"

#include <fcntl.h>
#include <glob.h>

#include <algorithm>

#include "base/log.h"
#include "md/gpu/allocation_ledger.h"
#include "md/gpu/host_registration.h"
#include "md/gpu/vendor_table.h"
#include "md/gpu/vendors.h"
#include "md/route/plan.h"

namespace skua::md {
namespace {

// UCP registers all that we call the allocation, and a BAR may hold only 256 MB. So a larger allocation is
// presented in windows of this size.
constexpr std::size_t kWindowBytes = std::size_t{32} << 20;

constexpr std::uint64_t bit(ucs_memory_type_t type) { return std::uint64_t{1} << type; }
constexpr std::uint64_t types_of(const Vendor& vendor) {
  return bit(vendor.device_type) | bit(vendor.managed_type);
}

// UCP models a peer's copies by its own copy endpoint for that memory type, and hangs where it has none. It
// also shares copies among all domains that list a type, so those that list one in vain must be its only
// ones.
std::uint64_t types_to_stand_in_for() {
  std::uint64_t types = gpu_memory_types();
  for (const Vendor* vendor : vendors()) {
    types = has_gpu(*vendor) ? types & ~types_of(*vendor) : types | types_of(*vendor);
  }
  return types;
}

// Pool memory goes as managed, as with UCX's own domain: neither NICs nor IPC may be given it.
ucs_memory_type_t type_of(const Allocation& allocation) {
  const Vendor& vendor = vendor_of(*allocation.runtime);
  const bool managed = allocation.kind == MemoryKind::managed || allocation.kind == MemoryKind::pool;
  return managed ? vendor.managed_type : vendor.device_type;
}

void report_free(const Allocation& allocation) {
  ucx::report_free({allocation.base, allocation.length, type_of(allocation)});
}

bool host_has_nics() {
  glob_t found{};
  const bool any = glob("/sys/class/infiniband/*", GLOB_NOSORT, nullptr, &found) != GLOB_NOMATCH;
  globfree(&found);
  return any;
}

Error refusal_in(const RoutePlan& plan) {
  if (plan.reasons.empty()) return fail(UCS_ERR_UNSUPPORTED, "UCX_SKUA_ROUTES leaves dmabuf out");
  return fail(UCS_ERR_UNSUPPORTED, "{}; fix: {}", plan.reasons.front().text, plan.reasons.front().fix);
}

void log_once_without_dmabuf(const Error& cause) {
  if (log::first_time("no dma-buf: " + cause.message))
    log::diag("UCX's own transports get no dma-buf: {}", cause.message);
}

// UCP passes an allocation's handle to copies as well, so it is a registration too: one of nothing.
struct GpuBlock : HostRegistration {
  explicit GpuBlock(void* start) : HostRegistration(nullptr, 0), address(start) {}

  void* address;
};

}  // namespace

GpuDomain::GpuDomain(const Vendor& vendor, Settings settings)
    : vendor_(vendor), settings_(std::move(settings)) {
  has_gpu_ = has_gpu(vendor);
  if (!has_gpu_) return;
  watch_allocations();
  if (!is_dormant(vendor)) std::call_once(attached_, &GpuDomain::attach, this);
}

void GpuDomain::attach() {
  const auto& runtime = runtime_of(vendor_);
  if (!runtime) return;
  for (const Device& device : (*runtime)->devices()) {
    system_devices_.push_back(
        ucx::add_gpu_to_topology(device.pci_address, static_cast<int>(system_devices_.size())));
  }
  nic_support_ = std::vector<NicSupport>(system_devices_.size());
  (*runtime)->report_frees_to(report_free);
  runtime_ = *runtime;
}

[[gnu::noinline]] Runtime* GpuDomain::attach_once_started() {
  if (has_gpu_ && !is_dormant(vendor_)) std::call_once(attached_, &GpuDomain::attach, this);
  return runtime_;
}

// Without hooks every host message comes here, so all that it does not need is out of line.
inline std::optional<Allocation> GpuDomain::classify(const void* address) {
  Runtime* attached = runtime_;
  if (attached == nullptr) attached = attach_once_started();
  return attached != nullptr ? attached->classify(address) : std::nullopt;
}

void GpuDomain::watch_allocations() {
  if (vendor_.watch_allocations != nullptr) vendor_.watch_allocations();
  // With hooks, a late report would strike the range's new allocations from the memory-type cache, and make
  // them "host".
  if (ucx::hooks_are_live(vendor_.name)) return;
  report_late_ = report_free;
  if (vendor_.watch_allocations != nullptr) return;
  ucx::disable_memory_type_cache();
  if (log::first_time(fmt::format("no hooks for {}", vendor_.name))) {
    log::diag("UCX has no allocation hooks for {0} here (libucm_{0}), so each buffer costs a driver query",
              vendor_.name);
  }
}

void GpuDomain::describe(ucx::abi::DomainAttributes& attributes) const {
  const std::uint64_t gpu_types = types_of(vendor_) | types_to_stand_in_for();
  attributes.flags = UCT_MD_FLAG_REG;
  attributes.access_mem_types = attributes.reg_mem_types = gpu_types | bit(UCS_MEMORY_TYPE_HOST);
  attributes.cache_mem_types = gpu_types;  // not the host's: a pin must not outlive its pages
  if (!has_gpu_) return;
  attributes.flags |= UCT_MD_FLAG_ALLOC;
  attributes.max_alloc = SIZE_MAX;
  attributes.detect_mem_types = attributes.alloc_mem_types =
      runtime_ != nullptr && runtime().has_managed_memory() ? types_of(vendor_) : bit(vendor_.device_type);
  attributes.dmabuf_mem_types = serves_dmabufs() ? bit(vendor_.device_type) : 0;
}

// The host's facts are left until a NIC wants a buffer: reading them may take long.
bool GpuDomain::serves_dmabufs() const {
  const auto may_export = [](const Device& device) { return device.exports_dmabuf != false; };
  return settings_.allows(Route::dmabuf) &&
         (runtime_ == nullptr || std::ranges::any_of(runtime().devices(), may_export));
}

std::vector<ucx::TransportDevice> GpuDomain::devices() const {
  return {{.name = vendor_.copy_device, .type = UCT_DEVICE_TYPE_ACC}};
}

Result<uct_mem_h> GpuDomain::register_memory(void* address, std::size_t length, std::uint64_t flags) {
  // UCP ends a request's own registration from its progress, where unpinning would wait for kernels. That
  // cannot be put off, since the application may free the pages next. So those, which ask for less access,
  // are not pinned.
  const bool lasts = (flags & UCT_MD_MEM_ACCESS_RMA) == UCT_MD_MEM_ACCESS_RMA;
  return static_cast<uct_mem_h>(new HostRegistration(address, lasts ? length : 0));
}

Result<> GpuDomain::deregister_memory(uct_mem_h handle, uct_completion_t* invalidated) {
  if (invalidated != nullptr) return fail(UCS_ERR_UNSUPPORTED, "a copy domain has no keys to invalidate");
  delete static_cast<HostRegistration*>(handle);
  return {};
}

Result<ucx::AllocatedMemory> GpuDomain::allocate(std::size_t length, ucs_memory_type_t type,
                                                 ucs_sys_device_t device) {
  if (!has_gpu_ || (bit(type) & types_of(vendor_)) == 0) return ucx::Domain::allocate(length, type, device);
  std::call_once(attached_, &GpuDomain::attach, this);
  SKUA_TRY(runtime_of(vendor_));
  const auto known = std::ranges::find(system_devices_, device);
  const bool named = device != UCS_SYS_DEVICE_ID_UNKNOWN && known != system_devices_.end();
  auto block = std::make_unique<GpuBlock>(nullptr);
  const auto address =
      runtime().allocate(named ? static_cast<int>(known - system_devices_.begin()) : -1,
                         type == vendor_.device_type ? MemoryKind::device : MemoryKind::managed,
                         std::max<std::size_t>(length, 1));
  // UCP tries an allocation to learn whether it can stage in GPU memory, in processes that use no GPU too.
  if (!address && address.error().status == UCS_ERR_NO_DEVICE) return Error{UCS_ERR_UNSUPPORTED, {}};
  SKUA_TRY(address);
  block->address = *address;
  ucx::abi::MemoryAttributes none{};
  query_memory(*address, length, none);  // UCX's hooks may not have seen it
  return ucx::AllocatedMemory{*address, length, static_cast<HostRegistration*>(block.release())};
}

Result<> GpuDomain::free(uct_mem_h handle) {
  const std::unique_ptr<GpuBlock> block(static_cast<GpuBlock*>(static_cast<HostRegistration*>(handle)));
  if (const auto allocation = runtime().classify(block->address)) report_free(*allocation);
  return runtime().free(block->address);
}

ucs_status_t GpuDomain::detect_memory(const void* address, std::size_t /*length*/, ucs_memory_type_t& type) {
  const auto allocation = classify(address);
  if (!allocation) return UCS_ERR_INVALID_ADDR;
  type = type_of(*allocation);
  return UCS_OK;
}

// A refusal makes UCP ask the next domain, and in the end take the memory for the host's.
ucs_status_t GpuDomain::query_memory(const void* address, std::size_t length,
                                     ucx::abi::MemoryAttributes& attributes) {
  const auto allocation = classify(address);
  if (!allocation) return UCS_ERR_INVALID_ADDR;
  answer_query(*allocation, reinterpret_cast<std::uintptr_t>(address), length, attributes);
  return UCS_OK;
}

[[gnu::noinline]] void GpuDomain::answer_query(const Allocation& allocation, std::uintptr_t address,
                                               std::size_t length, ucx::abi::MemoryAttributes& attributes) {
  ucx::describe_memory(survey(allocation, address, length), attributes);
  answer_dmabuf(allocation, address, length, attributes);
}

// The range that UCP should take for the buffer's allocation.
ucx::MemoryRange GpuDomain::survey(const Allocation& first, std::uintptr_t address, std::size_t length) {
  note(first);
  const std::uintptr_t end = address + std::max<std::size_t>(length, 1);
  std::uintptr_t mapped_end = first.base + first.length;
  bool registrable = (first.rdma_capable && nics_can_register(first)) || first.kind == MemoryKind::managed;
  // For a range that has no dma-buf UCX's verbs domains register the pointer, which may pin other pages.
  if (first.kind == MemoryKind::vmm && !runtime().exports_across_chunks()) registrable = false;
  while (first.kind == MemoryKind::vmm && mapped_end < end) {
    const auto chunk = runtime().classify(reinterpret_cast<const void*>(mapped_end));
    if (!chunk) break;
    note(*chunk);
    registrable = registrable && chunk->rdma_capable;
    mapped_end = chunk->base + chunk->length;
  }
  const std::uintptr_t window = address - (address - first.base) % kWindowBytes;
  const std::uintptr_t window_end = window + (end - window + kWindowBytes - 1) / kWindowBytes * kWindowBytes;
  return {window, std::max(end, std::min(window_end, mapped_end)) - window, type_of(first),
          system_devices_[first.device], registrable};
}

// A domain that offers dma-bufs makes UCX's InfiniBand domains take on its memory type, and a registration
// that then fails ends the transfer. Told beforehand, UCP copies instead.
bool GpuDomain::nics_can_register(const Allocation& allocation) {
  if (!serves_dmabufs()) return true;
  NicSupport& support = nic_support_[allocation.device];
  std::call_once(support.judged, [&] {
    if (!host_has_nics()) return;
    const RoutePlan plan = plan_routes(settings_, allocation, {});
    support.registrable = plan.zero_copy_expected;
    if (!support.registrable) log_once_without_dmabuf(refusal_in(plan));
  });
  return support.registrable;
}

void GpuDomain::note(const Allocation& allocation) {
  if (!AllocationLedger::of_process().note(allocation, report_late_)) return;
  // Copies on our own streams need this as much as RDMA does.
  const auto prepared = runtime().prepare_for_rdma(allocation);
  if (!prepared && log::first_time(prepared.error().message)) log::report(prepared.error(), log::Level::diag);
}

// Without a descriptor UCX's InfiniBand domain tries peer memory, and then UCP copies.
void GpuDomain::answer_dmabuf(const Allocation& allocation, std::uintptr_t address, std::size_t length,
                              ucx::abi::MemoryAttributes& attributes) const {
  const bool wants_fd = (attributes.field_mask & UCT_MD_MEM_ATTR_FIELD_DMABUF_FD) != 0;
  const bool wants_offset = (attributes.field_mask & UCT_MD_MEM_ATTR_FIELD_DMABUF_OFFSET) != 0;
  if (!wants_fd && !wants_offset) return;
  const auto exported = export_as_planned(allocation, address, length);
  if (!exported) log_once_without_dmabuf(exported.error());
  // UCP closes it with close(), which is not every vendor's way.
  if (wants_fd)
    attributes.dmabuf_fd = exported ? fcntl((*exported)->fd, F_DUPFD_CLOEXEC, 0) : UCT_DMABUF_FD_INVALID;
  if (wants_offset) attributes.dmabuf_offset = exported ? (*exported)->offset : 0;
}

Result<std::unique_ptr<Dmabuf>> GpuDomain::export_as_planned(const Allocation& allocation,
                                                             std::uintptr_t address,
                                                             std::size_t length) const {
  const RoutePlan plan = plan_routes(settings_, allocation, {});
  if (std::ranges::find(plan.routes, Route::dmabuf) == plan.routes.end()) return refusal_in(plan);
  SKUA_TRY(runtime().prepare_for_rdma(allocation));
  return ucx::has_data_direct_nic(system_devices_[allocation.device])
             ? runtime().export_pcie_dmabuf(allocation, address, length)
             : runtime().export_dmabuf(allocation, address, length);
}

}  // namespace skua::md
