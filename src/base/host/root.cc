#include "base/host/root.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <memory>
#include <system_error>

namespace skua::host {
namespace {

constexpr int kMostLinks = 40;
constexpr std::size_t kMostEntries = 65536;
constexpr std::size_t kMostAttributeBytes = std::size_t{16} << 20;

Error unusable(std::string_view why) { return fail(UCS_ERR_IO_ERROR, "{}", why); }

Error from_errno() {
  const int error = errno;
  const bool absent = error == ENOENT || error == ENOTDIR;
  return {absent ? UCS_ERR_NO_ELEM : UCS_ERR_IO_ERROR, std::generic_category().message(error), error};
}

const char* kind_of(unsigned mode) {
  if (S_ISREG(mode)) return "a file, not a folder";
  if (S_ISDIR(mode)) return "a folder, not a file";
  return S_ISFIFO(mode) ? "a FIFO" : "a device or socket";
}

std::string take_component(std::string& path) {
  const std::size_t start = std::min(path.find_first_not_of('/'), path.size());
  const std::size_t end = std::min(path.find('/', start), path.size());
  std::string component = path.substr(start, end - start);
  path.erase(0, end);
  return component;
}

Input input_of(const FileDescriptor& file) {
  return [fd = file.get()](std::span<char> buffer) -> Result<std::size_t> {
    const ssize_t count = TEMP_FAILURE_RETRY(::read(fd, buffer.data(), buffer.size()));
    if (count < 0) return from_errno();
    return static_cast<std::size_t>(count);
  };
}

}  // namespace

Root Root::live() { return {}; }

Result<Root> Root::open(const std::string& directory) {
  char resolved[PATH_MAX];
  if (realpath((directory + "/.").c_str(), resolved) == nullptr || directory.empty())
    return fail(UCS_ERR_INVALID_PARAM, "'{}' is no folder that can be read", directory);
  Root root;
  root.directory_ = resolved;
  return root;
}

std::string Root::to_host_path(const std::string& path) const {
  if (!is_live() && path.starts_with(directory_ + "/")) return path.substr(directory_.size());
  if (path.starts_with('/')) return path;
  char here[PATH_MAX];
  return fmt::format("{}/{}", is_live() && getcwd(here, sizeof here) != nullptr ? here : "", path);
}

// The absolute path that `link` points to.
Result<std::string> Root::follow(const std::string& link, std::string_view mount) {
  char buffer[PATH_MAX];
  const ssize_t length = readlink((directory_ + link).c_str(), buffer, sizeof buffer);
  if (length < 0) return from_errno();
  const std::string target(buffer, length);
  if (!target.starts_with('/')) return link.substr(0, link.rfind('/') + 1) + target;
  const std::string inside = to_host_path(target);
  const bool leads_to_mount = fmt::format("{}/", mount).starts_with(link + "/");
  return inside == target && !leads_to_mount ? std::string(mount) + target : inside;
}

Result<Root::Found> Root::find(const std::string& path, std::string_view mount) {
  if (const auto known = assumed_.find(path); known != assumed_.end()) return unusable(known->second);
  Found found{"", S_IFDIR};
  std::string rest = path;
  std::map<std::string, std::string> links;
  std::size_t after_links = rest.size();  // what is left of `path` itself
  for (int hops = 0; !rest.empty();) {
    const std::string name = take_component(rest);
    if (name.empty() || name == ".") continue;
    if (name == "..") {
      if (found.location.empty() && !is_live()) return unusable("a link out of the root");
      found.location.erase(std::min(found.location.rfind('/'), found.location.size()));
      continue;
    }
    const std::string next = fmt::format("{}/{}", found.location, name);
    struct stat status {};
    if (lstat((directory_ + next).c_str(), &status) != 0) {
      const Error error = from_errno();
      const bool in_target = hops > 0 && rest.size() >= after_links;
      return in_target && error.status == UCS_ERR_NO_ELEM ? unusable("a link to nothing under the root")
                                                          : error;
    }
    if (!S_ISLNK(status.st_mode)) {
      found = {next, status.st_mode};
      if (S_ISDIR(status.st_mode)) trail_.folders.insert(next);
      continue;
    }
    if (++hops > kMostLinks) return unusable("a link loop");
    const auto target = follow(next, mount);
    SKUA_TRY(target);
    links[next] = *target;
    after_links = std::min(after_links, rest.size());
    rest.insert(0, *target);
    found = {"", S_IFDIR};
  }
  trail_.links.merge(links);
  return found;
}

Result<FileDescriptor> Root::open_found(const Result<Found>& found, unsigned type) const {
  SKUA_TRY(found);
  // Merely opening a device can have effects.
  if ((found->mode & S_IFMT) != type) return unusable(kind_of(found->mode));
  FileDescriptor file(::open((directory_ + found->location).c_str(),
                             O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY));
  if (!file) return from_errno();
  return file;
}

void Root::note(const std::string& path, const Error& error) {
  if (error.status == UCS_ERR_NO_ELEM) {
    trail_.sources.push_back({path, Source::Outcome::missing, "", ""});
  } else {
    trail_.sources.push_back({path, Source::Outcome::skipped, error.message, ""});
  }
}

bool Root::read(const std::string& path, const std::function<Result<>(const Input&)>& parse,
                std::string_view mount) {
  const auto found = find(path, mount);
  const auto file = open_found(found, S_IFREG);
  const Result<> parsed = file ? parse(input_of(*file)) : file.error();
  if (!parsed) {
    note(path, parsed.error());
    return false;
  }
  trail_.sources.push_back({path, Source::Outcome::read, "", found->location});
  return true;
}

bool Root::read_lines(const std::string& path, const std::function<bool(Line)>& take) {
  return read(path, [&](const Input& input) { return for_each_line(input, kMostAttributeBytes, take); });
}

std::optional<std::string> Root::first_line(const std::string& path) {
  std::string text;
  const bool read = read_lines(path, [&](Line line) {
    text = line.text;
    return false;
  });
  return read ? std::optional(text) : std::nullopt;
}

std::optional<std::uint64_t> Root::number(const std::string& path, int base) {
  const auto text = first_line(path);
  if (!text) return std::nullopt;
  const auto value = to_number(*text, base);
  if (!value) reject("not a number");
  return value;
}

std::vector<std::string> Root::list(const std::string& path) {
  auto file = open_found(find(path, {}), S_IFDIR);
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(file ? fdopendir(file->get()) : nullptr, closedir);
  if (!folder) {
    note(path, file ? from_errno() : file.error());
    return {};
  }
  file->release();
  std::vector<std::string> names;
  while (const dirent* entry = readdir(folder.get())) {
    if (entry->d_name[0] != '.') names.emplace_back(entry->d_name);
    if (names.size() > kMostEntries) {
      note(path, unusable("too many entries"));
      return {};
    }
  }
  std::ranges::sort(names, {}, [](std::string_view name) { return std::pair(name.size(), name); });
  trail_.sources.push_back({path, Source::Outcome::read, "", ""});
  return names;
}

std::optional<std::string> Root::resolve(const std::string& path) {
  const auto found = find(path, {});
  if (!found) {
    note(path, found.error());
    return std::nullopt;
  }
  trail_.sources.push_back({path, Source::Outcome::read, "", ""});
  return found->location;
}

std::optional<std::string> Root::link_name(const std::string& folder, const std::string& name) {
  const std::string path = fmt::format("{}/{}", folder, name);
  const auto parent = find(folder, {});
  const auto target = parent ? follow(fmt::format("{}/{}", parent->location, name), {}) : parent.error();
  if (!target) {
    note(path, target.error());
    return std::nullopt;
  }
  trail_.links[fmt::format("{}/{}", parent->location, name)] = *target;
  trail_.sources.push_back({path, Source::Outcome::read, "", ""});
  return base_name(*target);
}

void Root::reject(std::string why) {
  Source& last = trail_.sources.back();
  last = {last.path, Source::Outcome::skipped, std::move(why), ""};
}

std::string base_name(std::string_view path) { return std::string(path.substr(path.rfind('/') + 1)); }

}  // namespace skua::host
