// Preloaded in front of libibverbs: registers simulated GPU memory, fails calls and counts objects.
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>

#include "sim/core/nic.h"
#include "sim/nic_profile.h"

#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

// By name, not by RTLD_NEXT: libibverbs usually comes with a plugin, outside the global scope.
#define REAL(function)                                                                           \
  ([] {                                                                                          \
    static std::atomic<void*> address;                                                           \
    return reinterpret_cast<decltype(&(function))>(find("libibverbs.so.1", #function, address)); \
  }())

namespace {

namespace profile = skua::sim::profile;

void* find(const char* library, const char* symbol, std::atomic<void*>& cache) {
  if (cache != nullptr) return cache;
  void* handle =
      dlmopen(LM_ID_BASE, library, RTLD_NOW | RTLD_NODELETE);  // UCX's dlopen may find a second copy
  if (handle == nullptr || (cache = dlsym(handle, symbol)) == nullptr) {
    std::fprintf(stderr, "skua-sim: %s\n", dlerror());
    std::abort();
  }
  return cache;
}

skua::sim::Nic& nic() {
  static std::atomic<void*> address;
  return *reinterpret_cast<decltype(&skua::sim::skua_sim_nic)>(
      find("libskuasim.so", "skua_sim_nic", address))();
}

int injected(const char* function, int usual_error) {
  const int error = nic().injected_error(function, usual_error);
  if (error != 0) errno = error;
  return error;
}

// Sets errno if a profile has refused a call.
bool refuses(int error) {
  if (error != 0) errno = error;
  return error != 0;
}

template <class Object>
Object* counted(const char* kind, Object* object) {
  if (object != nullptr) nic().count_live(kind, 1);
  return object;
}

int released(const char* function, const char* kind, int result) {
  if (result != 0) return result;
  nic().count_live(kind, -1);
  return injected(function, EIO);
}

// The header inlines these calls, so they are replaced in each context. All devices have one provider.
ibv_context_ops provider;
decltype(verbs_context::create_qp_ex) provider_create_qp_ex;
decltype(verbs_context::create_cq_ex) provider_create_cq_ex;
decltype(verbs_context::create_srq_ex) provider_create_srq_ex;
decltype(verbs_context::query_port) provider_query_port;
decltype(verbs_context::query_device_ex) provider_query_device_ex;
const std::atomic<bool>* faults_were_set;

// Costs a few instructions while no fault is set, since benchmarks count them.
int injected_on_data_path(const char* function, int usual_error) {
  return faults_were_set->load(std::memory_order_relaxed) ? injected(function, usual_error) : 0;
}

template <class Queue, class Request>
int post(const char* function, int (*real)(Queue*, Request*, Request**), Queue* queue, Request* request,
         Request** bad) {
  const int error = injected_on_data_path(function, ENOMEM);
  if (error == 0) return real(queue, request, bad);
  *bad = request;
  return error;
}

void intercept_data_path(ibv_context_ops& ops) {
  provider = ops;
  ops.post_send = [](auto... arguments) { return post("ibv_post_send", provider.post_send, arguments...); };
  ops.post_recv = [](auto... arguments) { return post("ibv_post_recv", provider.post_recv, arguments...); };
  ops.post_srq_recv = [](auto... arguments) {
    return post("ibv_post_srq_recv", provider.post_srq_recv, arguments...);
  };
  ops.poll_cq = [](ibv_cq* cq, int count, ibv_wc* completions) {
    return injected_on_data_path("ibv_poll_cq", EIO) != 0 ? -1 : provider.poll_cq(cq, count, completions);
  };
  ops.req_notify_cq = [](ibv_cq* cq, int solicited_only) {
    const int error = injected_on_data_path("ibv_req_notify_cq", EIO);
    return error != 0 ? error : provider.req_notify_cq(cq, solicited_only);
  };
}

void apply_profile(ibv_context_ops& ops) {
  ops.post_send = [](auto... arguments) {
    return post<ibv_qp, ibv_send_wr>(
        "ibv_post_send", [](auto... all) { return profile::post_send(provider.post_send, all...); },
        arguments...);
  };
  ops.post_srq_recv = [](ibv_srq* queue, ibv_recv_wr* requests, ibv_recv_wr** bad) {
    requests = profile::skip_lost_buffers(queue, requests);
    return requests != nullptr ? post("ibv_post_srq_recv", provider.post_srq_recv, queue, requests, bad) : 0;
  };
  ops.poll_cq = [](ibv_cq* cq, int count, ibv_wc* completions) {
    profile::land_old_writes();
    return injected_on_data_path("ibv_poll_cq", EIO) != 0 ? -1 : provider.poll_cq(cq, count, completions);
  };
}

int admit(ibv_context* device, const ibv_qp_init_attr_ex& wanted) {
  return profile::admit_qp(device, wanted.cap);
}
int admit(ibv_context* /*device*/, const ibv_cq_init_attr_ex& wanted) {
  return profile::admit_cq(static_cast<int>(wanted.cqe));
}
int admit(ibv_context* /*device*/, const ibv_srq_init_attr_ex& wanted) {
  return profile::admit_srq(wanted.attr);
}

ibv_qp* counted(const char* kind, ibv_qp* qp) {
  profile::add_qp(qp);
  return counted<ibv_qp>(kind, qp);
}

#define INTERCEPT_CREATE(operation, kind)                                                    \
  provider_##operation = context.operation;                                                  \
  if (context.operation != nullptr) {                                                        \
    context.operation = [](ibv_context* device, auto* attributes) {                          \
      return injected("ibv_" #operation, ENOMEM) != 0 || refuses(admit(device, *attributes)) \
                 ? nullptr                                                                   \
                 : counted(kind, provider_##operation(device, attributes));                  \
    };                                                                                       \
  }

void intercept_extensions(verbs_context& context) {
  INTERCEPT_CREATE(create_qp_ex, "ibv_qp")
  INTERCEPT_CREATE(create_cq_ex, "ibv_cq")
  INTERCEPT_CREATE(create_srq_ex, "ibv_srq")
  provider_query_port = context.query_port;
  context.query_port = [](ibv_context* device, std::uint8_t port, ibv_port_attr* attributes,
                          std::size_t size) {
    int error = injected("ibv_query_port", EIO);
    if (error == 0) error = provider_query_port(device, port, attributes, size);
    profile::limit(*attributes, size);
    return error;
  };
  provider_query_device_ex = context.query_device_ex;
  context.query_device_ex = [](ibv_context* device, auto* input, ibv_device_attr_ex* attributes,
                               std::size_t size) {
    int error = injected("ibv_query_device_ex", EIO);
    if (error == 0) error = provider_query_device_ex(device, input, attributes, size);
    profile::limit(attributes->orig_attr);
    return error;
  };
}

ibv_mr* register_address(ibv_pd* pd, void* address, std::size_t length, std::uint64_t iova, unsigned access) {
  if (injected("ibv_reg_mr", ENOMEM) != 0) return nullptr;
  ibv_mr* region = nic().register_address(REAL(ibv_reg_mr_iova2), pd, address, length, iova, access);
  profile::add_region(region, iova, access);
  return counted("ibv_mr", region);
}

}  // namespace

#define CREATE(function, kind, ...) \
  return injected(#function, ENOMEM) != 0 ? nullptr : counted(kind, REAL(function)(__VA_ARGS__))
#define DESTROY(function, kind, object) return released(#function, kind, REAL(function)(object))
// For calls that return an errno, and for those that return -1.
#define FORWARD(function, ...)                   \
  const int error = injected(#function, EINVAL); \
  return error != 0 ? error : REAL(function)(__VA_ARGS__)
#define FORWARD_OR_MINUS_ONE(function, ...) \
  return injected(#function, EIO) != 0 ? -1 : REAL(function)(__VA_ARGS__)

ibv_device** ibv_get_device_list(int* num_devices) {
  return injected(__func__, ENOSYS) != 0
             ? nullptr
             : profile::list_devices(REAL(ibv_get_device_list)(nullptr), num_devices);
}

void ibv_free_device_list(ibv_device** list) { REAL(ibv_free_device_list)(profile::real_list(list)); }

ibv_context* ibv_open_device(ibv_device* device) {
  if (injected(__func__, ENOMEM) != 0 || refuses(profile::is_for_management(device) ? EOPNOTSUPP : 0))
    return nullptr;
  ibv_context* context = counted("ibv_context", REAL(ibv_open_device)(device));
  if (context == nullptr) return nullptr;
  faults_were_set = &nic().faults_were_set();
  intercept_data_path(context->ops);
  if (profile::is_active()) apply_profile(context->ops);
  intercept_extensions(*verbs_get_ctx(context));
  return context;
}

int ibv_close_device(ibv_context* context) {
  return released(__func__, "ibv_context", REAL(ibv_close_device)(context)) != 0 ? -1 : 0;
}

ibv_mr* ibv_reg_mr(ibv_pd* pd, void* addr, size_t length, int access) {
  return register_address(pd, addr, length, reinterpret_cast<std::uintptr_t>(addr), access);
}

ibv_mr* ibv_reg_mr_iova(ibv_pd* pd, void* addr, size_t length, uint64_t iova, int access) {
  return register_address(pd, addr, length, iova, access);
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* addr, size_t length, uint64_t iova, unsigned access) {
  return register_address(pd, addr, length, iova, access);
}

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, uint64_t offset, size_t length, uint64_t iova, int fd, int access) {
  if (injected(__func__, ENOMEM) != 0) return nullptr;
  return counted("ibv_mr",
                 nic().register_dmabuf(REAL(ibv_reg_mr_iova2), pd, offset, length, iova, fd, access, false));
}

// The provider's own calls. A caller finds them in the library that holds a context's post_send.
extern "C" {
[[gnu::visibility("default")]] int mlx5dv_get_data_direct_sysfs_path(ibv_context* /*context*/, char* buf,
                                                                     size_t buf_len) {
  const char* path = profile::data_direct_path();
  if (path == nullptr) return ENODEV;
  return static_cast<size_t>(std::snprintf(buf, buf_len, "%s", path)) < buf_len ? 0 : ENOSPC;
}

[[gnu::visibility("default")]] ibv_mr* mlx5dv_reg_dmabuf_mr(ibv_pd* pd, uint64_t offset, size_t length,
                                                            uint64_t iova, int fd, int access,
                                                            int mlx5_access) {
  const bool is_valid =
      mlx5_access == 1 && profile::data_direct_path() != nullptr && iova % getpagesize() == 0;
  if (injected(__func__, ENOMEM) != 0 || refuses(is_valid ? 0 : EOPNOTSUPP)) return nullptr;
  return counted("ibv_mr",
                 nic().register_dmabuf(REAL(ibv_reg_mr_iova2), pd, offset, length, iova, fd, access, true));
}
}

int ibv_dereg_mr(ibv_mr* mr) {
  profile::remove_region(mr);
  return released(__func__, "ibv_mr", nic().deregister(REAL(ibv_dereg_mr), mr));
}

ibv_pd* ibv_alloc_pd(ibv_context* context) { CREATE(ibv_alloc_pd, "ibv_pd", context); }
int ibv_dealloc_pd(ibv_pd* pd) { DESTROY(ibv_dealloc_pd, "ibv_pd", pd); }

ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  CREATE(ibv_create_comp_channel, "ibv_channel", context);
}
int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  DESTROY(ibv_destroy_comp_channel, "ibv_channel", channel);
}

ibv_cq* ibv_create_cq(ibv_context* context, int cqe, void* cq_context, ibv_comp_channel* channel,
                      int comp_vector) {
  if (refuses(profile::admit_cq(cqe))) return nullptr;
  CREATE(ibv_create_cq, "ibv_cq", context, cqe, cq_context, channel, comp_vector);
}
int ibv_destroy_cq(ibv_cq* cq) { DESTROY(ibv_destroy_cq, "ibv_cq", cq); }

ibv_srq* ibv_create_srq(ibv_pd* pd, ibv_srq_init_attr* srq_init_attr) {
  if (refuses(profile::admit_srq(srq_init_attr->attr))) return nullptr;
  CREATE(ibv_create_srq, "ibv_srq", pd, srq_init_attr);
}
int ibv_destroy_srq(ibv_srq* srq) {
  profile::remove_srq(srq);
  DESTROY(ibv_destroy_srq, "ibv_srq", srq);
}

// A call that the profile refuses counts too, so that the n-th call is the same on every NIC.
ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
  if (injected(__func__, ENOMEM) != 0 || refuses(profile::admit_qp(pd->context, qp_init_attr->cap)))
    return nullptr;
  return counted("ibv_qp", REAL(ibv_create_qp)(pd, qp_init_attr));
}
int ibv_destroy_qp(ibv_qp* qp) {  // Tests read it as a count of calls.
  if (profile::remove_qp(qp)) injected("undrained_qp", 0);
  DESTROY(ibv_destroy_qp, "ibv_qp", qp);
}

ibv_ah* ibv_create_ah(ibv_pd* pd, ibv_ah_attr* attr) {
  if (refuses(profile::resolve(*attr))) return nullptr;
  CREATE(ibv_create_ah, "ibv_ah", pd, attr);
}
int ibv_destroy_ah(ibv_ah* ah) { DESTROY(ibv_destroy_ah, "ibv_ah", ah); }

int ibv_query_device(ibv_context* context, ibv_device_attr* device_attr) {
  int error = injected(__func__, EINVAL);
  if (error == 0) error = REAL(ibv_query_device)(context, device_attr);
  profile::limit(*device_attr);
  return error;
}

int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask) {
  int error = injected(__func__, EINVAL);
  if (error == 0) error = profile::admit_change(qp, *attr, attr_mask);
  return refuses(error) ? error : REAL(ibv_modify_qp)(qp, attr, attr_mask);
}

int ibv_query_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask, ibv_qp_init_attr* init_attr) {
  int error = injected(__func__, EINVAL);
  if (error == 0) error = REAL(ibv_query_qp)(qp, attr, attr_mask, init_attr);
  profile::correct_query(qp, *attr);
  return error;
}

int ibv_modify_srq(ibv_srq* srq, ibv_srq_attr* srq_attr, int srq_attr_mask) {
  FORWARD(ibv_modify_srq, srq, srq_attr, srq_attr_mask);
}

int _ibv_query_gid_ex(ibv_context* context, uint32_t port_num, uint32_t gid_index, ibv_gid_entry* entry,
                      uint32_t flags, size_t entry_size) {
  const int error = injected("ibv_query_gid_ex", EIO);
  return error != 0 ? error : REAL(_ibv_query_gid_ex)(context, port_num, gid_index, entry, flags, entry_size);
}

ssize_t _ibv_query_gid_table(ibv_context* context, ibv_gid_entry* entries, size_t max_entries, uint32_t flags,
                             size_t entry_size) {
  const int error = injected("ibv_query_gid_table", EIO);
  return error != 0 ? -error : REAL(_ibv_query_gid_table)(context, entries, max_entries, flags, entry_size);
}

int ibv_query_gid(ibv_context* context, uint8_t port_num, int index, ibv_gid* gid) {
  FORWARD_OR_MINUS_ONE(ibv_query_gid, context, port_num, index, gid);
}

int ibv_query_pkey(ibv_context* context, uint8_t port_num, int index, __be16* pkey) {
  FORWARD_OR_MINUS_ONE(ibv_query_pkey, context, port_num, index, pkey);
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** cq_context) {
  FORWARD_OR_MINUS_ONE(ibv_get_cq_event, channel, cq, cq_context);
}

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  if (injected(__func__, EIO) != 0 || REAL(ibv_get_async_event)(context, event) != 0) return -1;
  profile::note_event(*event);
  // Soft-RoCE never reports its own death, so a harmless event can stand in.
  if (event->event_type == IBV_EVENT_GID_CHANGE && injected("device_fatal", EIO) != 0) {
    event->event_type = IBV_EVENT_DEVICE_FATAL;
  }
  return 0;
}
