#pragma once

#include <istream>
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

// Where an MPI cannot serve GPU and host memory equally well at once.
struct Choices {
  bool mpich_shm = false;    // MPICH keeps its own shared memory, which cannot take GPU buffers
  bool ucx_windows = false;  // Open MPI gives UCX the windows that it allocates, too
};

// The variables that the job needs, each with the user's value where `current` has one. `configured` holds
// what UCX's configuration files set, which a variable would override.
Environment job_settings(const Environment& current, const Environment& configured,
                         const Installation& installation, Choices choices);

// Adds the settings of one ucx.conf.
void parse_ucx_conf(std::istream& file, Environment& configured);

// The orterun of Open MPI 4 passes on nothing but OMPI_* by itself. This names the rest, in whichever
// of its two mutually exclusive ways the user has not ruled out.
void forward_through_orterun(const Environment& current, Environment& settings,
                             std::vector<std::string>& command);

}  // namespace skua::run
