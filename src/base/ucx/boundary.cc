#include "base/ucx/boundary.h"

#include <exception>
#include <new>

#include "base/log.h"

namespace skua::ucx {

ucs_status_t status_of_exception() noexcept {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    log::error("out of memory");
    return UCS_ERR_NO_MEMORY;
  } catch (const std::exception& exception) {
    log::error("unexpected failure: {}", exception.what());
  } catch (...) {
    log::error("unexpected failure");
  }
  return UCS_ERR_IO_ERROR;
}

}  // namespace skua::ucx
