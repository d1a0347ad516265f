#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/host/root.h"
#include "tools/info/manifest.h"
#include "tools/info/survey.h"

namespace skua::info {

// Keeps of each file only what a verdict depends on, and replaces names and addresses in that.
class Anonymiser {
 public:
  Anonymiser(host::Root& root, const Survey& survey);

  std::string excerpt(const host::Source& source);

  // For paths and file contents. A host may be called "boot", so only names that contain it are replaced.
  std::string rename(std::string text) const;

  Manifest scrub(Manifest manifest) const;

 private:
  // Replaces the host's name and users' homes.
  std::string scrub(std::string text) const;
  std::string replace_gid(const std::string& text);
  std::string chosen_lines(const host::Source& source);

  host::Root& root_;
  const Survey& survey_;
  std::vector<std::string> host_names_;
  std::vector<std::pair<std::string, std::string>> renames_;
  std::map<host::GidAddress, int> gid_numbers_;
};

}  // namespace skua::info
