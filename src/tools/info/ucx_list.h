#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace skua::info {

// One of UCX's lists of names. UCS splits it and expands its ranges, and each kind is then matched as the
// UCX in question matches it.
class UcxList {
 public:
  enum class Kind : std::uint8_t {
    transports,  // whole names, and no wildcards
    devices,     // likewise; from 1.21 with "^" and without the port, from 1.22 with ranges
    modules,     // wildcards
  };

  // An empty `ucx_version` is the latest.
  UcxList(const char* setting, std::string text, Kind kind, const std::string& ucx_version);

  const std::vector<std::string>& words() const { return words_; }
  std::string assignment() const { return setting_ + "=" + text_; }

  // UCX does not start with one that is not.
  bool is_valid() const { return valid_; }
  bool is_negated() const { return negated_; }
  bool allows(const std::string& name) const;

  // "ASSIGNMENT leaves out NAME", and why where a word seems to include it.
  std::string explain(const std::string& name) const;

  // A command after which the list allows `name`.
  std::string fix(const std::string& name) const;

 private:
  bool matches(const std::string& word, const std::string& name) const;

  std::string setting_;
  std::string text_;
  Kind kind_;
  bool plain_ = false;  // a list of devices before 1.21
  bool valid_ = true;
  bool all_ = false;
  bool negated_ = false;
  std::vector<std::string> words_;
};

}  // namespace skua::info
