#include "tools/programs/find_ucx.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <glob.h>
#include <sys/auxv.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <functional>
#include <set>
#include <sstream>

#include "base/file_descriptor.h"
#include "base/ucx/instance.h"

namespace skua::programs {
namespace {

namespace fs = std::filesystem;

constexpr int kFirstThatScans = 22;
constexpr unsigned kSecondsToAnswer = 20;
constexpr std::size_t kMostPrograms = 16;  // the rest of a long command is its input

// What `body` writes in a child process, line by line. It gets no input, so the command keeps all of its own.
std::vector<std::string> lines_from(const std::function<void()>& body) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return {};
  const FileDescriptor reader(ends[0]);
  FileDescriptor writer(ends[1]);
  const pid_t child = fork();
  if (child == 0) {
    dup2(writer.get(), STDOUT_FILENO);
    const int nothing = open("/dev/null", O_RDWR);
    dup2(nothing, STDIN_FILENO);
    dup2(nothing, STDERR_FILENO);
    alarm(kSecondsToAnswer);
    body();
    _exit(0);
  }
  writer.reset();
  std::stringstream text;
  char chunk[4096];
  for (ssize_t got = 0; (got = read(reader.get(), chunk, sizeof chunk)) > 0;) text.write(chunk, got);
  if (child > 0) waitpid(child, nullptr, 0);
  std::vector<std::string> lines;
  for (std::string line; std::getline(text, line);) lines.push_back(line);
  return lines;
}

std::vector<std::string> files_matching(const fs::path& folder, const char* pattern) {
  std::string whole;
  for (const char letter : folder.string())
    whole += letter == '/' ? std::string("/") : std::string{'\\', letter};
  glob_t found{};
  std::vector<std::string> files;
  if (glob((whole + '/' + pattern).c_str(), GLOB_BRACE, nullptr, &found) == 0)
    files.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return files;
}

fs::path resolved(const fs::path& path) {
  std::error_code ignored;
  return fs::canonical(path, ignored);
}

bool is_named(const fs::path& path, const char* pattern) {
  return fnmatch(pattern, path.filename().c_str(), FNM_EXTMATCH) == 0;
}

// In a namespace of its own, since this program may be linked to another UCX.
std::string version_of(const std::string& libucp) {
  const auto lines = lines_from([&] {
    setenv("UCX_MEM_EVENTS", "n", 1);  // installing the hooks is slow
    void* library = dlmopen(LM_ID_NEWLM, libucp.c_str(), RTLD_LAZY);
    if (void* version = library != nullptr ? dlsym(library, "ucp_get_version_string") : nullptr)
      dprintf(STDOUT_FILENO, "\nversion %s\n", reinterpret_cast<const char* (*)()>(version)());
  });
  const std::string_view mark = "version ";
  const auto line =
      std::ranges::find_if(lines, [&](const std::string& text) { return text.starts_with(mark); });
  return line != lines.end() ? line->substr(mark.size()) : "";
}

class Search {
 public:
  std::vector<FoundUcx> found;

  void add_program(const fs::path& file) {
    user_ = file;
    // A virtual environment's Python is a link, and knows its environment only by the link's place.
    if (is_named(file, "python*([0-9.t])")) return add_python(file);
    std::string first(256, '\0');
    std::ifstream(file).getline(first.data(), first.size());
    if (first.starts_with("\177ELF")) add_libraries_of(file);
    if (is_named(file, "@(mpirun|mpiexec|orterun)*")) {
      for (const auto& mpi :
           files_matching(resolved(file).parent_path(), "../lib{,64,/*-linux-gnu}/libmpi.so"))
        add_libraries_of(mpi);
    }
    std::istringstream interpreter(first.starts_with("#!") ? first.c_str() + 2 : "");
    for (std::string word; interpreter >> word;) {
      if (is_named(word, "python*([0-9.t])") && !locate(word).empty()) add_python(locate(word));
    }
  }

 private:
  bool is_new(const fs::path& file) { return !file.empty() && seen_.insert(file).second; }

  void add_ucx(const fs::path& libucp) {
    if (const fs::path file = resolved(libucp); is_new(file))
      found.push_back({file, version_of(file), user_});
  }

  // As ldd does it: the dynamic linker runs none of the file's code.
  void add_libraries_of(const fs::path& link) {
    const fs::path file = resolved(link);
    if (is_named(file, "libucp[-.]*")) return add_ucx(file);
    if (!is_new(file)) return;
    const std::string linker = ucx::file_at(reinterpret_cast<void*>(getauxval(AT_BASE)));
    std::vector<fs::path> libraries{file};
    for (const std::string& line :
         lines_from([&] { execl(linker.c_str(), linker.c_str(), "--list", file.c_str(), nullptr); })) {
      const std::size_t start = line.find('/');
      if (start != std::string::npos) libraries.emplace_back(line.substr(start, line.rfind(" (") - start));
    }
    for (const fs::path& library : libraries) {
      if (is_named(library, "libucp[-.]*")) add_ucx(library);
      // A user of UCT alone.
      if (is_named(library, "libuct.so*")) add_ucx(library.parent_path() / "libucp.so.0");
      if (!is_named(library, "libmpi.so*")) continue;
      // Open MPI may open its UCX component only when it starts.
      for (const auto& component :
           files_matching(resolved(library).parent_path(), "{,openmpi/lib/}openmpi*/mca_pml_ucx.so"))
        add_libraries_of(component);
    }
  }

  // Which of its packages a script will import is not known, so all count.
  void add_python(const fs::path& python) {
    if (!is_new(python)) return;
    const char* ask = "import sys; print(sys.prefix + '/lib', *sys.path[1:], sep='\\n')";
    const auto folders = lines_from([&] { execl(python.c_str(), python.c_str(), "-c", ask, nullptr); });
    for (const std::string& folder : folders) {
      if (!folder.starts_with('/')) continue;
      const bool is_conda_lib = &folder == &folders.front();
      for (const auto& libucp :
           files_matching(folder, is_conda_lib ? "libucp.so.0" : "{*,.*libs,*/lib*,*/.libs}/libucp[-.]*so*"))
        add_ucx(libucp);
      for (const auto& extension : files_matching(folder, "mpi4py/MPI.*.so")) add_libraries_of(extension);
    }
  }

  std::set<fs::path> seen_;
  std::string user_;
};

}  // namespace

bool FoundUcx::fits() const { return bool(ucx::check_version(version)); }

bool FoundUcx::scans_folders() const { return ucx::minor_of(version) >= kFirstThatScans; }

std::string locate(const std::string& word) {
  std::error_code ignored;
  const auto is_program = [&](const fs::path& file) {
    return fs::is_regular_file(file, ignored) && (access(file.c_str(), X_OK) == 0 || is_named(file, "*.so*"));
  };
  if (word.empty()) return "";
  if (word.find('/') == std::string::npos) {
    const char* variable = std::getenv("PATH");
    std::istringstream folders(variable != nullptr ? variable : "/bin:/usr/bin");
    for (std::string folder; std::getline(folders, folder, ':');) {
      if (is_program(fs::path(folder) / word)) return fs::path(folder) / word;
    }
  }
  return is_program(word) ? word : "";
}

std::vector<FoundUcx> find_ucx(const std::vector<std::string>& command) {
  Search search;
  std::size_t programs = 0;
  for (const std::string& word : command) {
    std::string file = locate(word);
    if (file.empty() && command.size() == 1) file = locate(word + "/bin/python");
    if (!file.empty() && ++programs <= kMostPrograms) search.add_program(file);
  }
  return search.found;
}

bool all_fit(const std::vector<FoundUcx>& found) {
  return !found.empty() && std::ranges::all_of(found, &FoundUcx::fits);
}

std::string describe(const std::vector<FoundUcx>& found) {
  if (found.empty()) {
    return "Found no UCX. If a script or a launcher starts the program, name the program itself, or its "
           "Python.\n";
  }
  std::string text;
  for (const FoundUcx& ucx : found) {
    text += fmt::format("{} uses UCX {}: {}\n  ", ucx.user,
                        ucx.version.empty() ? "of unknown version" : ucx.version, ucx.libucp);
    if (ucx.version.empty()) {
      text += "That library does not load; ldd shows what it lacks.\n";
    } else if (!ucx.fits()) {
      text += fmt::format("skua does not fit, and will stay off: it supports UCX 1.{} to 1.{}.\n",
                          ucx::kOldestMinor, ucx::kNewestMinor);
    } else {
      text += fmt::format("skua fits. Start it with skua_run, or {}.\n",
                          ucx.scans_folders() ? "set UCX_MODULE_DIR" : "preload libskua.so.0");
    }
  }
  return text;
}

}  // namespace skua::programs
