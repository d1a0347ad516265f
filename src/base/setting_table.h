#pragma once

#include <ucs/config/parser.h>

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/settings.h"

// UCX finds each UCX_SKUA_* value, in the environment, ucx.conf or ucp_config_modify. It gets them as plain
// strings, since it would close a whole component over one that it cannot parse. They are parsed here: a bad
// value is logged once, with the accepted ones, and takes its default.
namespace skua {

template <class T>
struct Syntax {
  std::string accepted;  // completes "give ..."
  // Gets the value without the blanks and quotes around it.
  std::function<std::optional<T>(const std::string&)> parse;
};

namespace syntax {
Syntax<bool> boolean();
Syntax<ucs_on_off_auto_value_t> on_off_auto();
Syntax<std::size_t> bytes(std::size_t least, std::size_t most);
Syntax<std::size_t> number(std::size_t least, std::size_t most);
Syntax<std::size_t> hex(std::size_t most);
Syntax<std::size_t> or_auto(const Syntax<std::size_t>& plain, std::size_t automatic);
Syntax<double> seconds(double least, double most);
Syntax<std::string> path();
}  // namespace syntax

// Blanks, and quotes that no shell has removed, as in ucx.conf or a container's env file.
std::string unquoted(std::string_view text);

// A table as UCX sees it. UCX fills an array of strings from it, one for each row: the "texts".
class SettingFields {
 public:
  static constexpr const char* kPrefix = "SKUA_";

  SettingFields(const SettingFields&) = delete;
  SettingFields& operator=(const SettingFields&) = delete;

  std::size_t texts_size() const { return rows_.size() * sizeof(char*); }

  // For UCX, whose texts then hold those of `tables` one after another. What it points to is never freed.
  static ucs_config_global_list_entry_t entry(const char* name,
                                              std::initializer_list<const SettingFields*> tables);

 protected:
  struct Field {
    const char* name;  // without UCX_SKUA_
    const char* default_value;
    const char* help;
    std::string accepted;
    std::function<bool(const std::string& text, void* values)> assign;
  };

  explicit SettingFields(std::vector<Field> rows);
  ~SettingFields() = default;

  void parse_into(const void* texts, void* values) const;
  void read_into(void* values) const;

 private:
  std::vector<Field> rows_;
  ucs_config_global_list_entry_t entry_;
};

// The settings that fill a `Values`. A table must live for ever.
template <class Values>
class SettingTable final : public SettingFields {
 public:
  struct Row : Field {
    template <class Member, class T>
    Row(const char* key, const char* usual, Member Values::*member, const Syntax<T>& syntax, const char* text)
        : Field{key, usual, text, syntax.accepted,
                [member, parse = syntax.parse](const std::string& given, void* values) {
                  const std::optional<T> value = parse(given);
                  if (value) static_cast<Values*>(values)->*member = static_cast<Member>(*value);
                  return value.has_value();
                }} {}
  };

  SettingTable(std::initializer_list<Row> rows) : SettingFields({rows.begin(), rows.end()}) {}

  // From the texts that UCX gave a domain or an interface.
  Values parse(const void* texts) const {
    Values values{};
    parse_into(texts, &values);
    return values;
  }

  // From the environment and UCX's configuration files, as they are now.
  Values read() const {
    Values values{};
    read_into(&values);
    return values;
  }
};

const SettingTable<Settings>& shared_settings();

}  // namespace skua
