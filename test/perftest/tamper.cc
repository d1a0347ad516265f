// Preloaded into skua_perftest, it damages transfers as $SKUA_TAMPER says, to show that this is noticed.
#include <dlfcn.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <string_view>

#define REAL(function) reinterpret_cast<decltype(&(function))>(dlsym(RTLD_NEXT, #function))

namespace {

// The first transfers are left alone, so that what goes missing later leaves older data behind.
constexpr int kIntactTransfers = 3;

template <class Start>
ucs_status_ptr_t tamper(size_t count, Start start) {
  static const char* const setting = std::getenv("SKUA_TAMPER");
  static int transfers = 0;
  const std::string_view how = setting != nullptr && ++transfers > kIntactTransfers ? setting : "";
  if (how == "short") return start(count - 1);
  if (how == "long") return start(count + 1);
  if (how == "refuse") return UCS_STATUS_PTR(UCS_ERR_IO_ERROR);
  if (how == "drop") return nullptr;
  if (how == "die") raise(SIGKILL);
  while (how == "hang") pause();
  return start(count);
}

}  // namespace

ucs_status_ptr_t ucp_tag_send_nbx(ucp_ep_h ep, const void* buffer, size_t count, ucp_tag_t tag,
                                  const ucp_request_param_t* param) {
  return tamper(count, [&](size_t n) { return REAL(ucp_tag_send_nbx)(ep, buffer, n, tag, param); });
}

ucs_status_ptr_t ucp_am_recv_data_nbx(ucp_worker_h worker, void* data_desc, void* buffer, size_t count,
                                      const ucp_request_param_t* param) {
  return tamper(count,
                [&](size_t n) { return REAL(ucp_am_recv_data_nbx)(worker, data_desc, buffer, n, param); });
}

ucs_status_ptr_t ucp_put_nbx(ucp_ep_h ep, const void* buffer, size_t count, uint64_t remote_addr,
                             ucp_rkey_h rkey, const ucp_request_param_t* param) {
  return tamper(count, [&](size_t n) { return REAL(ucp_put_nbx)(ep, buffer, n, remote_addr, rkey, param); });
}

ucs_status_ptr_t ucp_get_nbx(ucp_ep_h ep, void* buffer, size_t count, uint64_t remote_addr, ucp_rkey_h rkey,
                             const ucp_request_param_t* param) {
  return tamper(count, [&](size_t n) { return REAL(ucp_get_nbx)(ep, buffer, n, remote_addr, rkey, param); });
}
