#include "tools/info/ucx_list.h"

#include <dlfcn.h>
#include <fmt/ranges.h>
#include <fnmatch.h>
#include <ucs/config/parser.h>

#include <algorithm>

#include "base/host/kernel.h"
#include "base/setting_table.h"

namespace skua::info {
namespace {

std::string for_shell(const std::string& text) {
  return text.find_first_of("^*?[\\ \"") == std::string::npos ? text : "'" + text + "'";
}

}  // namespace

UcxList::UcxList(const char* setting, std::string text, Kind kind, const std::string& ucx_version)
    : setting_(setting), text_(std::move(text)), kind_(kind) {
  const auto version = host::parse_version(ucx_version);
  const auto since = [&](std::uint64_t minor) { return !version || *version >= host::Version{1, minor, 0}; };
  plain_ = kind == Kind::devices && !since(21);

  ucs_config_parser_t parser = UCS_CONFIG_TYPE_ALLOW_LIST;
  if (plain_) parser = UCS_CONFIG_TYPE_STRING_ARRAY;
  // By name, since this program must start on an older UCS too.
  void* with_ranges = dlsym(RTLD_DEFAULT, "ucs_config_sscanf_allow_list_with_ranges");
  if (kind == Kind::devices && since(22) && with_ranges != nullptr)
    parser.read = reinterpret_cast<decltype(parser.read)>(with_ranges);

  ucs_config_allow_list_t list{{}, UCS_CONFIG_ALLOW_LIST_ALLOW};
  void* parsed = plain_ ? static_cast<void*>(&list.array) : &list;
  valid_ = parser.read(text_.c_str(), parsed, parser.arg) == 1;
  if (!valid_) return;
  words_.assign(list.array.names, list.array.names + list.array.count);
  negated_ = list.mode == UCS_CONFIG_ALLOW_LIST_NEGATE;
  all_ = list.mode == UCS_CONFIG_ALLOW_LIST_ALLOW_ALL || (plain_ && std::ranges::count(words_, "all") != 0);
  parser.release(parsed, parser.arg);
}

bool UcxList::matches(const std::string& word, const std::string& name) const {
  if (kind_ == Kind::modules) return fnmatch(word.c_str(), name.c_str(), 0) == 0;
  if (kind_ == Kind::transports) return word == name || word == "\\" + name;
  return word == name || (!plain_ && word == name.substr(0, name.find(':')));
}

bool UcxList::allows(const std::string& name) const {
  if (all_ || !valid_) return true;
  return negated_ !=
         std::ranges::any_of(words_, [&](const std::string& word) { return matches(word, name); });
}

std::string UcxList::explain(const std::string& name) const {
  const std::string device = name.substr(0, name.find(':'));
  const char* why = "";
  for (const std::string& word : negated_ ? std::vector<std::string>() : words_) {
    if (word == device) {
      why = " (this UCX needs the port too)";
    } else if (unquoted(word) == name || unquoted(word) == device || word.find_first_of("\"'") != word.npos) {
      why = " (UCX takes blanks and quotes for part of a name)";
    } else if (fnmatch(word.c_str(), name.c_str(), 0) == 0 || fnmatch(word.c_str(), device.c_str(), 0) == 0) {
      why = " (UCX takes no wildcards here)";
    }
  }
  return fmt::format("{} leaves out {}{}", assignment(), name, why);
}

std::string UcxList::fix(const std::string& name) const {
  std::vector<std::string> words = words_;
  if (negated_) {
    std::erase_if(words, [&](const std::string& word) { return matches(word, name); });
    if (words.empty()) return "unset " + setting_;
  } else {
    words.push_back(name);
  }
  return fmt::format("export {}={}", setting_,
                     for_shell(fmt::format("{}{}", negated_ ? "^" : "", fmt::join(words, ","))));
}

}  // namespace skua::info
