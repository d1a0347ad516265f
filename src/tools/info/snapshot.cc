#include "tools/info/snapshot.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>

#include "tools/info/anonymiser.h"

namespace skua::info {
namespace {

constexpr std::size_t kMostManifestBytes = std::size_t{16} << 20;

Result<std::string> read_whole(const host::Input& input) {
  std::string text;
  for (char buffer[16384];;) {
    const auto count = input(buffer);
    SKUA_TRY(count);
    if (*count == 0) return text;
    text.append(buffer, *count);
    if (text.size() > kMostManifestBytes)
      return fail(UCS_ERR_EXCEEDS_LIMIT, "larger than {}", host::format_bytes(kMostManifestBytes));
  }
}

Result<> make_folders(const std::string& path) {
  for (std::size_t end = 0; end != std::string::npos;) {
    end = path.find('/', end + 1);
    const std::string folder = path.substr(0, end);
    if (mkdir(folder.c_str(), 0777) != 0 && errno != EEXIST) return system_failure("mkdir " + folder, errno);
  }
  return {};
}

std::string parent_of(const std::string& path) { return path.substr(0, path.rfind('/')); }

// Leaves a file that is already there as it is.
Result<> write_file(const std::string& path, const std::string& text) {
  FileDescriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
  if (!file) return errno == EEXIST ? Result<>() : system_failure("creating " + path, errno);
  gzFile stream = gzdopen(file.release(), path.ends_with(".gz") ? "w" : "wT");
  if (stream == nullptr) return system_failure("writing " + path, ENOMEM);
  const bool written = gzwrite(stream, text.data(), text.size()) == static_cast<int>(text.size());
  if (gzclose(stream) != Z_OK || !written) return system_failure("writing " + path, errno);
  return {};
}

// Relative, so that no tool that follows it leaves the snapshot.
std::string relative_target(const std::string& link, const std::string& target) {
  const std::string parent = parent_of(link) + "/";
  if (target.starts_with(parent) && target != parent) return target.substr(parent.size());
  std::string ups = ".";
  for (auto depth = std::ranges::count(parent, '/'); depth > 1; --depth) ups += "/..";
  return ups + target;
}

// The place of a skipped file, which must show in its folder's listing. The manifest says what was wrong.
std::vector<std::string> skipped_locations(host::Root& root, const Survey& survey) {
  std::vector<std::string> locations;
  for (const host::Source& source : survey.sources) {
    if (source.outcome != host::Source::Outcome::skipped) continue;
    if (const auto parent = root.resolve(parent_of(source.path));
        parent && (parent->empty() || root.trail().folders.contains(*parent)))
      locations.push_back(*parent + "/" + host::base_name(source.path));
  }
  return locations;
}

}  // namespace

Result<std::optional<Manifest>> open_snapshot(host::Root& root) {
  Result<Manifest> manifest = Error{};
  root.read(Manifest::kPath, [&](const host::Input& input) -> Result<> {
    const auto text = read_whole(input);
    SKUA_TRY(text);
    manifest = parse_manifest(*text);
    SKUA_TRY(manifest);
    return {};
  });
  const host::Source& source = root.trail().sources.back();
  if (source.outcome == host::Source::Outcome::missing) return std::optional<Manifest>();
  if (source.outcome == host::Source::Outcome::skipped) {
    return fail(UCS_ERR_INVALID_PARAM,
                "{} of the snapshot cannot be used: {}; mend it, or remove it to judge the files alone",
                Manifest::kPath + 1, source.why);
  }
  for (const auto& [path, why] : manifest->skipped) root.assume_skipped(path, why);
  return std::optional(*manifest);
}

Result<> prepare_capture(const std::string& directory) {
  SKUA_TRY(make_folders(directory));
  auto target = host::Root::open(directory);
  SKUA_TRY(target);
  if (target->list("/").empty()) return {};
  return fail(UCS_ERR_ALREADY_EXISTS, "{} is not empty; give --capture a new folder", directory);
}

Result<> capture(host::Root& root, const Survey& survey, const std::string& directory) {
  const std::vector<std::string> skipped = skipped_locations(root, survey);
  const host::Trail trail = root.trail();
  Anonymiser anonymiser(root, survey);
  const auto in_snapshot = [&](const std::string& path) { return directory + anonymiser.rename(path); };

  for (const std::string& folder : trail.folders) SKUA_TRY(make_folders(in_snapshot(folder)));
  Manifest manifest{survey.settings, survey.answers, {}};
  for (const host::Source& source : survey.sources) {
    if (source.path == Manifest::kPath) continue;
    if (source.outcome == host::Source::Outcome::skipped) manifest.skipped[source.path] = source.why;
    if (!source.location.empty())
      SKUA_TRY(write_file(in_snapshot(source.location), anonymiser.excerpt(source)));
  }
  for (const auto& [link, target] : trail.links) {
    const std::string path = in_snapshot(link);
    if (symlink(relative_target(anonymiser.rename(link), anonymiser.rename(target)).c_str(), path.c_str()) !=
        0)
      return system_failure("linking " + path, errno);
  }
  for (const std::string& location : skipped) SKUA_TRY(write_file(in_snapshot(location), ""));
  return write_file(directory + Manifest::kPath, to_text(anonymiser.scrub(manifest)));
}

}  // namespace skua::info
