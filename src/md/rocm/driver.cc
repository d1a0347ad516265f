#include "md/rocm/driver.h"

#include <glob.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <vector>

#include "base/log.h"
#include "base/ucx/instance.h"

namespace skua::md::rocm {
namespace {

// A Python wheel brings a runtime of its own, with or without a version or a hash in the file's name.
std::vector<std::string> loaded_runtimes() {
  constexpr std::string_view kName = "libhsa-runtime64";
  auto paths = ucx::loaded_libraries(kName);
  std::erase_if(paths,
                [&](std::string_view path) { return !path.substr(path.rfind('/') + 1).starts_with(kName); });
  return paths;
}

bool is_started(const std::string& path) {
  const auto library = Library::open(path.c_str());
  decltype(&hsa_system_get_info) get_info = nullptr;
  std::uint16_t major = 0;
  return library && library->find("hsa_system_get_info", get_info) &&
         get_info(HSA_SYSTEM_INFO_VERSION_MAJOR, &major) == HSA_STATUS_SUCCESS;
}

std::string choose_runtime() {
  const auto loaded = loaded_runtimes();
  if (const auto started = std::ranges::find_if(loaded, is_started); started != loaded.end()) return *started;
  return loaded.empty() ? "libhsa-runtime64.so.1" : loaded.front();
}

// The digits and dots that follow `mark` in `text`.
std::string number_after(std::string_view text, std::string_view mark) {
  const std::size_t start = text.find(mark);
  if (start == std::string_view::npos) return {};
  text.remove_prefix(start + mark.size());
  return std::string(text.substr(0, text.find_first_not_of("0123456789.")));
}

// Distributions build ROCr without its release's number, which HIP's file name has: libamdhip64.so.6.4.43484.
std::string release_of_hip_in(const std::filesystem::path& folder) {
  glob_t found{};
  std::string version;
  if (glob((folder / "libamdhip64.so.*.*.*").c_str(), 0, nullptr, &found) == 0 && found.gl_pathc == 1)
    version = number_after(found.gl_pathv[0], "libamdhip64.so.");
  globfree(&found);
  return version.substr(0, version.rfind('.'));
}

}  // namespace

bool runtime_is_started() { return std::ranges::any_of(loaded_runtimes(), is_started); }

std::string Driver::release() const {
  std::error_code ignored;
  const auto file = std::filesystem::canonical(ucx::file_at(reinterpret_cast<void*>(hsa_init)), ignored);
  std::string installed;
  std::ifstream(file.parent_path() / "../.info/version") >> installed;
  const char* build = "";
  hsa_system_get_info(HSA_AMD_SYSTEM_INFO_BUILD_VERSION, static_cast<void*>(&build));
  for (const std::string& number : {number_after(installed, ""), number_after(build, "rocm-rel-"),
                                    release_of_hip_in(file.parent_path())}) {
    if (!number.empty()) return "ROCm " + number;
  }
  return fmt::format("ROCm of unknown release ({})", file.filename().string());
}

Result<> Driver::load() {
  const auto opened = Library::open(choose_runtime().c_str());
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
  if (address == nullptr || process.inherited()) return info;
  // A host pointer is no error. Without an answer UCP takes the memory for the host's, so ask twice.
  hsa_status_t status = HSA_STATUS_SUCCESS;
  for (int tries = 0; tries < 2; ++tries) {
    status = hsa_amd_pointer_info(address, &info, nullptr, nullptr, nullptr);
    if (status == HSA_STATUS_SUCCESS) return info;
  }
  warn_of_unclassified(address, failure("hsa_amd_pointer_info", status).message);
  return {};
}

void warn_of_unclassified(const void* address, std::string_view cause) {
  if (!log::first_time(fmt::format("unclassified: {}", cause))) return;
  log::warn(
      "{} is taken for host memory, which crashes the process if it is not: {}; fix: use memory that "
      "hipMalloc, hipMemMap or the host allocated, on a GPU that this process can see",
      address, cause);
}

}  // namespace skua::md::rocm
