#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/result.h"

// Finds a UCX among the loaded libraries by its symbols, since wheels change the file names. This code
// refers to no symbol of UCX, so that the loader can use it too.
namespace skua::ucx {

inline constexpr int kOldestMinor = 18;
inline constexpr int kNewestMinor = 22;

// One UCX in this process. A process may hold several: an MPI's and a wheel's.
class Instance {
 public:
  // The UCX that the library or program which holds `address` is linked to. It then stays loaded.
  static Result<Instance> used_by(const void* address);

  // Each UCX that is loaded, in the order of loading.
  static std::vector<Instance> all();

  // A symbol of libuct, libucs or libucm, at the address that this UCX itself uses. Null if it has none.
  void* symbol(const char* name) const;

  // Whether `library`, a handle of dlopen or RTLD_DEFAULT, leads to this UCX.
  bool is_behind(void* library) const;

  // "1.22.0"
  Result<std::string> version() const;

  // The file of libuct.
  const std::string& path() const { return path_; }

  bool operator==(const Instance& other) const { return libuct_ == other.libuct_; }

 private:
  Instance(void* libuct, std::string path) : libuct_(libuct), path_(std::move(path)) {}
  static Result<Instance> with_libuct_of(void* library);

  void* libuct_;
  std::string path_;
};

// 22 for "1.22.0". Zero for anything but a UCX 1.
int minor_of(std::string_view version);

// The private ABI changes between minor versions. The error says what to do.
Result<> check_version(std::string_view version);

// The files of the loaded libraries, with those first whose name holds `likely`.
std::vector<std::string> loaded_libraries(std::string_view likely);

// The file of the library or program that holds `address`, or nothing.
std::string file_at(const void* address);

}  // namespace skua::ucx
