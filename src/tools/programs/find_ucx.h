#pragma once

#include <string>
#include <vector>

// Which UCX a command will use, found without running the command.
namespace skua::programs {

struct FoundUcx {
  std::string libucp;   // with links resolved
  std::string version;  // empty if the library does not load
  std::string user;     // the program or Python that brings it

  bool fits() const;
  // Otherwise libskua must be preloaded.
  bool scans_folders() const;
};

// Each word of `command` that names a program, a library or a Python environment's folder counts, so that a
// launcher's program is found too. A script counts as its interpreter.
std::vector<FoundUcx> find_ucx(const std::vector<std::string>& command);

// The file that `word` names, on the PATH if need be. Empty if there is none.
std::string locate(const std::string& word);

// A few lines for each UCX, or why there is none.
std::string describe(const std::vector<FoundUcx>& found);

// False if there is none.
bool all_fit(const std::vector<FoundUcx>& found);

}  // namespace skua::programs
