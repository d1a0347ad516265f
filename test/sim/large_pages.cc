// Preloaded, it tells skua, its tests and the simulated drivers that a page has 64 KiB, as on many ARM hosts.
// UCX and the C library, which deal with the real kernel, hear the truth.
#include <dlfcn.h>
#include <unistd.h>

#include <string_view>

namespace {

constexpr int kLargePage = 65536;

bool is_ours(const void* caller) {
  Dl_info object{};
  if (dladdr(caller, &object) == 0) return false;
  std::string_view name = object.dli_fname;
  name.remove_prefix(name.rfind('/') + 1);
  return name.find("skua") != name.npos || name.ends_with("_test");
}

long real_sysconf(int name) { return reinterpret_cast<long (*)(int)>(dlsym(RTLD_NEXT, "sysconf"))(name); }

}  // namespace

long sysconf(int name) noexcept {
  return name == _SC_PAGESIZE && is_ours(__builtin_return_address(0)) ? kLargePage : real_sysconf(name);
}

int getpagesize() noexcept {
  return is_ours(__builtin_return_address(0)) ? kLargePage : static_cast<int>(real_sysconf(_SC_PAGESIZE));
}
