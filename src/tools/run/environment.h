#pragma once

#include <map>
#include <string>
#include <vector>

// What a job needs in its environment to run on skua. These are pure functions.
namespace skua::run {

using Environment = std::map<std::string, std::string>;

struct Installation {
  std::string library_folder;  // holds libskua.so.0 and skua/
  bool ucx_scans_folders;      // from 1.22 on; before, the library must be preloaded
};

// The variables that the job needs, each with the user's value where `current` has one.
Environment job_settings(const Environment& current, const Installation& installation);

// The orterun of Open MPI 4 passes on nothing but OMPI_* by itself. This names the rest, in whichever
// of its two mutually exclusive ways the user has not ruled out.
void forward_through_orterun(const Environment& current, Environment& settings,
                             std::vector<std::string>& command);

}  // namespace skua::run
