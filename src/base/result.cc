#include "base/result.h"

#include <cerrno>
#include <system_error>

namespace skua {
namespace {

ucs_status_t status_of(int error) {
  switch (error) {
    case ENOMEM:
      return UCS_ERR_NO_MEMORY;
    case EMFILE:
    case ENFILE:
      return UCS_ERR_EXCEEDS_LIMIT;
    case EOPNOTSUPP:
    case EPROTONOSUPPORT:
    case ENOSYS:
      return UCS_ERR_UNSUPPORTED;
    default:
      return UCS_ERR_IO_ERROR;
  }
}

}  // namespace

Error system_failure(std::string_view call, int error) {
  const char* hint = error == EMFILE ? " (raise the limit with `ulimit -n`)" : "";
  return {status_of(error),
          fmt::format("{} failed: {}{}", call, std::generic_category().message(error), hint), error};
}

}  // namespace skua
