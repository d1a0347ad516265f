#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/file_descriptor.h"
#include "base/host/text.h"
#include "base/result.h"

namespace skua::host {

enum class State : std::uint8_t { unknown, no, yes };

constexpr const char* name_of(State state) {
  constexpr const char* names[] = {"unknown", "no", "yes"};
  return names[static_cast<int>(state)];
}

struct Fact {
  State state = State::unknown;
  std::string source;  // empty where nothing told
};

// A path that was tried.
struct Source {
  enum class Outcome : std::uint8_t { read, missing, skipped };

  std::string path;
  Outcome outcome = Outcome::read;
  std::string why;       // it was skipped
  std::string location;  // of a file that was read: its path without links
};

constexpr const char* name_of(Source::Outcome outcome) {
  constexpr const char* names[] = {"read", "missing", "skipped"};
  return names[static_cast<int>(outcome)];
}

// Everything that a Root has touched, which is what a snapshot must hold.
struct Trail {
  std::vector<Source> sources;
  std::set<std::string> folders;
  std::map<std::string, std::string> links;  // to absolute targets
};

// The file system of a host, live or in a snapshot. Paths are the host's own, and links are followed as
// the host would follow them, but never out of the directory. Only regular files are opened. Whatever
// cannot be read gives an empty answer and a note in the trail.
class Root {
 public:
  static Root live();
  static Result<Root> open(const std::string& directory);

  bool is_live() const { return directory_.empty(); }
  const Trail& trail() const { return trail_; }
  Source::Outcome last_outcome() const { return trail_.sources.back().outcome; }

  // A path as this process names it, as the host would name it.
  std::string to_host_path(const std::string& path) const;

  // Streams a file to `parse`, whose error marks it as skipped. Where `path` lies in another system's
  // tree, `mount` is the top of that tree, at which absolute links start.
  bool read(const std::string& path, const std::function<Result<>(const Input&)>& parse,
            std::string_view mount = {});
  bool read_lines(const std::string& path, const std::function<bool(Line)>& take);
  std::optional<std::string> first_line(const std::string& path);
  std::optional<std::uint64_t> number(const std::string& path, int base = 10);

  // The names in a folder, shorter ones first, which sorts numbers.
  std::vector<std::string> list(const std::string& path);

  // The path without links.
  std::optional<std::string> resolve(const std::string& path);

  // The last component of the target of a link, which need not exist.
  std::optional<std::string> link_name(const std::string& folder, const std::string& name);

  // Marks the file that was read last as skipped, because its contents make no sense.
  void reject(std::string why);

  // Makes `path` fail as it did on the host that a snapshot was taken of.
  void assume_skipped(const std::string& path, const std::string& why) { assumed_[path] = why; }

 private:
  struct Found {
    std::string location;
    unsigned mode = 0;
  };

  Result<Found> find(const std::string& path, std::string_view mount);
  Result<std::string> follow(const std::string& link, std::string_view mount);
  Result<FileDescriptor> open_found(const Result<Found>& found, unsigned type) const;
  void note(const std::string& path, const Error& error);

  std::string directory_;
  Trail trail_;
  std::map<std::string, std::string> assumed_;
};

// The last component of a path.
std::string base_name(std::string_view path);

}  // namespace skua::host
