#include "base/ucx/instance.h"

#include <dlfcn.h>
#include <glob.h>
#include <link.h>

#include <algorithm>
#include <charconv>
#include <memory>

namespace skua::ucx {
namespace {

// Private functions, which no application wraps or takes the address of.
constexpr const char* kInLibucs = "ucs_load_modules";
constexpr const char* kInLibuct = "uct_component_register";
constexpr const char* kVersionInLibucp = "ucp_get_version_string";

struct Close {
  void operator()(void* library) const { dlclose(library); }
};
using Handle = std::unique_ptr<void, Close>;

Handle open_loaded(const std::string& path) { return Handle(dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD)); }

// libucp.so.0 beside libuct.so.0, and libucp-HASH.so.0.0.0 beside libuct-OTHERHASH.so.0.0.0.
std::vector<std::string> libucp_files_beside(const std::string& libuct) {
  const std::size_t name = libuct.rfind('/') + 1;
  const bool renamed = libuct.compare(name, 7, "libuct.") != 0;
  std::string pattern;
  for (const char letter : libuct.substr(0, name)) pattern += {'\\', letter};
  pattern += renamed ? "*ucp[!.]*.so*" : "libucp.so*";
  glob_t found{};
  std::vector<std::string> files;
  if (glob(pattern.c_str(), 0, nullptr, &found) == 0)
    files.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return files;
}

}  // namespace

std::string file_at(const void* address) {
  Dl_info place{};
  return dladdr(address, &place) != 0 && place.dli_fname != nullptr ? place.dli_fname : "";
}

std::vector<std::string> loaded_libraries(std::string_view likely) {
  std::vector<std::string> files;
  const auto note = [](dl_phdr_info* library, std::size_t, void* list) {
    if (*library->dlpi_name != '\0')
      static_cast<std::vector<std::string>*>(list)->emplace_back(library->dlpi_name);
    return 0;
  };
  dl_iterate_phdr(note, &files);
  std::stable_partition(files.begin(), files.end(), [&](const std::string& file) {
    return file.find(likely, file.rfind('/') + 1) != std::string::npos;
  });
  return files;
}

Result<Instance> Instance::with_libuct_of(void* library) {
  const void* inside = library != nullptr ? dlsym(library, kInLibuct) : nullptr;
  std::string path = inside != nullptr ? file_at(inside) : "";
  Handle libuct = path.empty() ? nullptr : open_loaded(path);
  if (libuct == nullptr) return fail(UCS_ERR_NO_ELEM, "no libuct");
  return Instance(libuct.release(), std::move(path));
}

Result<Instance> Instance::used_by(const void* address) {
  Dl_info place{};
  link_map* object = nullptr;
  dladdr1(address, &place, reinterpret_cast<void**>(&object), RTLD_DL_LINKMAP);
  // The program's name is empty here, and opens as the global scope.
  const Handle user = object != nullptr ? open_loaded(object->l_name) : nullptr;
  if (auto direct = with_libuct_of(user.get())) return direct;

  // libucs loads the modules, and does not depend on libuct.
  if (const void* libucs = user != nullptr ? dlsym(user.get(), kInLibucs) : nullptr) {
    for (const std::string& file : loaded_libraries("uct")) {
      const Handle library = open_loaded(file);
      if (library == nullptr || dlsym(library.get(), kInLibucs) != libucs) continue;
      if (auto found = with_libuct_of(library.get())) return found;
    }
  }
  return fail(UCS_ERR_NO_ELEM, "{} is linked to no UCX", file_at(address));
}

std::vector<Instance> Instance::all() {
  std::vector<Instance> instances;
  for (const std::string& file : loaded_libraries("uct")) {
    // Opening a library runs its constructors if they are still to come, so leave the others alone.
    if (!instances.empty() && file.find("uct", file.rfind('/') + 1) == std::string::npos) break;
    const auto found = with_libuct_of(open_loaded(file).get());
    if (found && std::ranges::find(instances, *found) == instances.end()) instances.push_back(*found);
  }
  return instances;
}

bool Instance::is_behind(void* library) const {
  return dlsym(library, kInLibucs) == dlsym(libuct_, kInLibucs);
}

void* Instance::symbol(const char* name) const {
  // A program that uses one of UCX's variables holds the only live copy of it.
  void* global = is_behind(RTLD_DEFAULT) ? dlsym(RTLD_DEFAULT, name) : nullptr;
  void* own = dlsym(libuct_, name);
  return own != nullptr && global != nullptr ? global : own;
}

// libuct does not tell its version, so ask the libucp that is linked to it.
Result<std::string> Instance::version() const {
  const auto ask = [&](void* library) -> const char* {
    void* function = library != nullptr && is_behind(library) ? dlsym(library, kVersionInLibucp) : nullptr;
    return function != nullptr ? reinterpret_cast<const char* (*)()>(function)() : nullptr;
  };
  for (const std::string& file : loaded_libraries("ucp")) {
    if (const char* version = ask(open_loaded(file).get())) return std::string(version);
  }
  for (const std::string& file : libucp_files_beside(path_)) {
    if (const char* version = ask(dlopen(file.c_str(), RTLD_LAZY | RTLD_LOCAL))) return std::string(version);
  }
  return fail(UCS_ERR_UNSUPPORTED, "cannot tell which UCX this is: no usable libucp beside {}", path_);
}

int minor_of(std::string_view version) {
  int minor = 0;
  if (version.starts_with("1.")) std::from_chars(version.data() + 2, version.data() + version.size(), minor);
  return minor;
}

Result<> check_version(std::string_view version) {
  const int minor = minor_of(version);
  if (minor >= kOldestMinor && minor <= kNewestMinor) return {};
  return fail(
      UCS_ERR_UNSUPPORTED,
      "this build is for UCX 1.{} to 1.{}, but the process runs UCX {}, so skua stays off. Use one of "
      "those{}",
      kOldestMinor, kNewestMinor, version,
      minor != 0 && minor < kOldestMinor ? "" : ", or a later release of skua");
}

}  // namespace skua::ucx
