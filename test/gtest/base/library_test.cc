#include "base/library.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>

#include "base/ucx/instance.h"
#include "base/ucx/memory_events.h"

namespace skua::test {
namespace {

// Any library in the system's folder would do.
constexpr const char* kName = "libBrokenLocale.so.1";
constexpr const char* kSymbol = "__ctype_get_mb_cur_max";

bool finds_the_programs_own_copy() {
  const std::string own = testing::TempDir() + "bundled-" + std::to_string(getpid()) + ".so";
  void* installed = dlopen(kName, RTLD_NOW);
  if (installed == nullptr) return false;
  std::filesystem::copy_file(ucx::file_at(dlsym(installed, kSymbol)), own);
  dlclose(installed);
  const bool is_loaded = dlopen(own.c_str(), RTLD_NOW) != nullptr;
  std::filesystem::remove(own);
  if (!is_loaded || !ucx::redirect_calls("a_function_that_nobody_calls", reinterpret_cast<void*>(getpid)))
    return false;

  const auto library = Library::open(kName);
  void (*function)() = nullptr;
  return library && library->find(kSymbol, function) &&
         ucx::file_at(reinterpret_cast<void*>(function)) == own;
}

// In a child, since the hook stays.
TEST(Library, IsTheLoadedOneAlsoWhereUcxHooksDlopen) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(std::_Exit(!finds_the_programs_own_copy()), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace skua::test
