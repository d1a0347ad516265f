#pragma once

#include <map>
#include <string>
#include <string_view>

#include "base/result.h"
#include "base/settings.h"
#include "tools/info/answers.h"

namespace skua::info {

// The part of a snapshot that is not a file of the host. docs/snapshots.md describes it.
struct Manifest {
  static constexpr const char* kPath = "/skua-snapshot.json";
  static constexpr int kFormat = 1;

  Settings settings;
  Answers answers;
  std::map<std::string, std::string> skipped;  // why, by path
};

std::string to_text(const Manifest& manifest);

Result<Manifest> parse_manifest(std::string_view text);

}  // namespace skua::info
