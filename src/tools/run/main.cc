#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <memory>
#include <stdexcept>
#include <string_view>

#include "config.h"
#include "tools/programs/find_ucx.h"
#include "tools/run/environment.h"

namespace skua::run {
namespace {

// As env(1) has them.
constexpr int kOwnFailure = 125;
constexpr int kCannotRun = 126;
constexpr int kNotFound = 127;

constexpr const char* kUsage = R"(usage: skua_run [OPTION...] COMMAND...
       skua_run [OPTION...] --env[=sh|tcl|lua] [COMMAND...]
       skua_run --check COMMAND...
Runs COMMAND, such as mpirun or srun, with what UCX, Open MPI and MPICH need to use skua.
Variables that are already set keep their values.
  --check        say which UCX the command uses, and whether skua fits it
  --env          print the settings instead, for a job script (sh) or a module file (tcl, lua)
  --mpich-shm    leave MPICH its shared memory: faster for host buffers, but within a node
                 it takes no GPU buffer
  --ucx-windows  give UCX the windows of Open MPI's MPI_Win_allocate: puts and gets on them
                 may use GPU buffers, but atomics and locks are slower
)";

struct Syntax {
  std::string_view flag;
  const char* line;
  std::string_view special;  // between its quotes
  const char* escaped;
};

constexpr Syntax kSyntaxes[] = {
    {"--env", "export {}='{}'\n", "'", "'\\{}'"},
    {"--env=sh", "export {}='{}'\n", "'", "'\\{}'"},
    {"--env=tcl", "setenv {} \"{}\"\n", "\"\\$[]", "\\{}"},
    {"--env=lua", "setenv(\"{}\", \"{}\")\n", "\"\\\n", "\\{}"},
};

void print_settings(const Environment& settings, const Syntax& syntax) {
  for (const auto& [name, value] : settings) {
    std::string quoted;
    for (const char letter : value) {
      const bool special = syntax.special.find(letter) != std::string_view::npos;
      quoted += fmt::format(fmt::runtime(special ? syntax.escaped : "{}"), letter);
    }
    fmt::print(fmt::runtime(syntax.line), name, quoted);
  }
  if (std::fflush(stdout) != 0)
    throw std::runtime_error(fmt::format("cannot write: {}", std::strerror(errno)));
}

Environment current_environment() {
  Environment variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (const char* equals = std::strchr(*entry, '=')) {
      variables.emplace(std::string(*entry, equals - *entry), equals + 1);
    }
  }
  return variables;
}

// UCX's configuration files, in its order. The one in UCX's own prefix is not known here.
Environment ucx_configuration(const Environment& current) {
  std::vector<std::string> folders{"/etc/ucx"};
  for (const char* name : {"HOME", "UCX_CONFIG_DIR"}) {
    if (current.contains(name)) folders.push_back(current.at(name));
  }
  folders.emplace_back(".");
  Environment configured;
  for (const std::string& folder : folders) {
    std::ifstream file(folder + "/ucx.conf");
    parse_ucx_conf(file, configured);
  }
  return configured;
}

// Empty if it does not exist.
std::string real_path(const std::string& path) {
  const std::unique_ptr<char, decltype(&std::free)> resolved(realpath(path.c_str(), nullptr), &std::free);
  return resolved ? resolved.get() : "";
}

// Where the command shows no UCX, it probably has the one that skua's own programs use.
bool every_ucx_scans(const std::vector<std::string>& command, const std::string& folder) {
  auto found = programs::find_ucx(command);
  if (found.empty()) found = programs::find_ucx({folder + "/skua/libskuacore.so.0"});
  return std::ranges::all_of(found, &programs::FoundUcx::scans_folders);
}

int check(const std::vector<std::string>& command) {
  const auto found = programs::find_ucx(command);
  fmt::print("{}", programs::describe(found));
  return programs::all_fit(found) ? 0 : 1;
}

// Beside the program first, so that an installation can be moved.
Installation find_installation(const std::vector<std::string>& command) {
  const std::string program = real_path("/proc/self/exe");
  const std::string prefix = program.substr(0, program.rfind('/')) + "/..";
  const std::string configured = SKUA_LIBDIR;
  for (const std::string& folder :
       {prefix + configured.substr(configured.rfind('/')), prefix + "/lib", configured}) {
    if (access((folder + "/skua/libskuacore.so.0").c_str(), F_OK) != 0) continue;
    Installation found{real_path(folder), every_ucx_scans(command, folder)};
    if (!found.ucx_scans_folders && found.library_folder.find_first_of(": ") != std::string::npos) {
      throw std::runtime_error(
          fmt::format("LD_PRELOAD cannot name a file in '{}'; install skua to a path without "
                      "spaces or colons",
                      found.library_folder));
    }
    return found;
  }
  throw std::runtime_error(
      fmt::format("the plugins are neither in {}/lib/skua nor in {}/skua", prefix, configured));
}

// Open MPI 4's mpirun and mpiexec are links to orterun.
bool is_orterun(const std::string& program) {
  if (program.find('/') != std::string::npos) return real_path(program).ends_with("/orterun");
  const char* variable = std::getenv("PATH");
  const std::string path = variable != nullptr ? variable : "/bin:/usr/bin";
  for (std::size_t start = 0; start <= path.size();) {
    const std::size_t end = std::min(path.find(':', start), path.size());
    const std::string candidate = (end == start ? "." : path.substr(start, end - start)) + '/' + program;
    if (access(candidate.c_str(), X_OK) == 0) return is_orterun(candidate);
    start = end + 1;
  }
  return false;
}

Environment settings_for(const Environment& current, Choices choices,
                         const std::vector<std::string>& command) {
  return job_settings(current, ucx_configuration(current), find_installation(command), choices);
}

Choices take_choices(std::vector<std::string>& arguments) {
  Choices choices;
  for (; !arguments.empty(); arguments.erase(arguments.begin())) {
    if (arguments.front() == "--mpich-shm") {
      choices.mpich_shm = true;
    } else if (arguments.front() == "--ucx-windows") {
      choices.ucx_windows = true;
    } else {
      break;
    }
  }
  return choices;
}

int execute(std::vector<std::string> command, Choices choices) {
  const Environment current = current_environment();
  Environment settings = settings_for(current, choices, command);
  if (is_orterun(command.front())) forward_through_orterun(current, settings, command);
  for (const auto& [name, value] : settings) setenv(name.c_str(), value.c_str(), 1);

  std::vector<char*> argv(command.size() + 1);
  std::transform(command.begin(), command.end(), argv.begin(), [](std::string& word) { return word.data(); });
  execvp(argv.front(), argv.data());
  const int error = errno;
  fmt::print(stderr, "skua_run: cannot run '{}': {}\n", command.front(), std::strerror(error));
  return error == ENOENT ? kNotFound : kCannotRun;
}

int run(std::vector<std::string> arguments) {
  const Choices choices = take_choices(arguments);
  const std::string first = arguments.empty() ? "" : arguments.front();
  if (first == "--") arguments.erase(arguments.begin());
  if (!arguments.empty() && (first == "--" || !first.starts_with('-'))) return execute(arguments, choices);

  if (first == "--check" && arguments.size() > 1) return check({arguments.begin() + 1, arguments.end()});
  if (first == "-h" || first == "--help" || first == "--version") {
    fmt::print("{}", first == "--version" ? "skua_run " PACKAGE_VERSION "\n" : kUsage);
    return 0;
  }
  for (const Syntax& syntax : kSyntaxes) {
    if (first != syntax.flag) continue;
    arguments.erase(arguments.begin());
    print_settings(settings_for(current_environment(), choices, arguments), syntax);
    return 0;
  }
  fmt::print(stderr, "{}", kUsage);
  return kOwnFailure;
}

}  // namespace
}  // namespace skua::run

int main(int argc, char** argv) {
  try {
    return skua::run::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    fmt::print(stderr, "skua_run: {}\n", error.what());
    return skua::run::kOwnFailure;
  }
}
