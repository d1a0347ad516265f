#pragma once

#include <optional>
#include <string>

#include "base/host/root.h"
#include "tools/info/manifest.h"
#include "tools/info/survey.h"

namespace skua::info {

// The manifest of a snapshot, which `root` then heeds. Empty for a bare tree of files.
Result<std::optional<Manifest>> open_snapshot(host::Root& root);

// Creates `directory`, unless it is there and empty.
Result<> prepare_capture(const std::string& directory);

// Saves what `survey` was made from, without what identifies the host.
Result<> capture(host::Root& root, const Survey& survey, const std::string& directory);

}  // namespace skua::info
