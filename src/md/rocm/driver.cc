#include "md/rocm/driver.h"

namespace skua::md::rocm {

Result<> Driver::load() {
  const auto opened = Library::open("libhsa-runtime64.so.1");
  if (!opened) return fail(UCS_ERR_NO_DEVICE, "no ROCm runtime: {}", opened.error().message);
  const Library& library = *opened;
  const char* missing = nullptr;
  SKUA_HSA_REQUIRED(SKUA_FIND_REQUIRED_SYMBOL)
  if (missing != nullptr)
    return fail(UCS_ERR_UNSUPPORTED, "the ROCm runtime is too old: it lacks {}", missing);
  SKUA_HSA_OPTIONAL(SKUA_FIND_OPTIONAL_SYMBOL)
  return {};
}

Error Driver::failure(const char* call, hsa_status_t status) const {
  const char* text = nullptr;
  if (hsa_status_string(status, &text) != HSA_STATUS_SUCCESS) text = "error";
  return fail(status == HSA_STATUS_ERROR_OUT_OF_RESOURCES ? UCS_ERR_NO_MEMORY : UCS_ERR_IO_ERROR,
              "{} failed: {} ({:#x})", call, text, static_cast<unsigned>(status));
}

hsa_amd_pointer_info_t Driver::pointer_info(const void* address) const {
  hsa_amd_pointer_info_t info{};
  info.size = sizeof(info);
  // A host pointer is no error. Without an answer UCP takes the memory for the host's, so ask twice.
  for (int tries = 0; tries < 2 && address != nullptr && !process.inherited(); ++tries) {
    if (hsa_amd_pointer_info(address, &info, nullptr, nullptr, nullptr) == HSA_STATUS_SUCCESS) return info;
  }
  info.type = HSA_EXT_POINTER_TYPE_UNKNOWN;
  return info;
}

}  // namespace skua::md::rocm
