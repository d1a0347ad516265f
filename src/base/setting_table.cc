#include "base/setting_table.h"

#include <ucs/sys/string.h>

#include <algorithm>
#include <cctype>

#include "base/host/text.h"
#include "base/log.h"

namespace skua {
namespace {

std::string lower_case(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

template <class T>
std::optional<T> within(std::optional<T> value, T least, T most) {
  return value && *value >= least && *value <= most ? value : std::nullopt;
}

template <class T>
std::optional<T> scan(int (*by_ucs)(const char*, void*, const void*), const std::string& text) {
  T value{};
  return by_ucs(lower_case(text).c_str(), &value, nullptr) == 1 ? std::optional(value) : std::nullopt;
}

// The number is read here, because UCS lets it overflow.
std::optional<std::size_t> to_bytes(std::string_view text, std::size_t most) {
  const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789"));
  const std::string one = fmt::format("1{}", host::trim(text.substr(digits.size())));
  const auto count = host::to_number(digits);
  std::size_t unit = 0;
  if (!count || one.size() > 3 || (one.size() > 1 && std::isalpha(static_cast<unsigned char>(one[1])) == 0))
    return std::nullopt;
  if (ucs_str_to_memunits(one.c_str(), &unit) != UCS_OK || *count > most / unit) return std::nullopt;
  return *count * unit;
}

std::string memory_units(std::size_t bytes) {
  char text[32];
  return ucs_memunits_to_str(bytes, text, sizeof text);
}

}  // namespace

Syntax<bool> syntax::boolean() {
  return {"y or n", [](const std::string& text) -> std::optional<bool> {
            const auto value = scan<int>(ucs_config_sscanf_bool, text);
            return value ? std::optional(*value != 0) : std::nullopt;
          }};
}

Syntax<ucs_on_off_auto_value_t> syntax::on_off_auto() {
  return {"on, off or auto", [](const std::string& text) {
            return scan<ucs_on_off_auto_value_t>(ucs_config_sscanf_on_off_auto, text);
          }};
}

Syntax<std::size_t> syntax::bytes(std::size_t least, std::size_t most) {
  return {fmt::format("a whole number of bytes, K, M or G, from {} to {}", memory_units(least),
                      memory_units(most)),
          [=](const std::string& text) { return within(to_bytes(text, most), least, most); }};
}

Syntax<std::size_t> syntax::number(std::size_t least, std::size_t most) {
  return {fmt::format("a number from {} to {}", least, most),
          [=](const std::string& text) { return within<std::size_t>(host::to_number(text), least, most); }};
}

Syntax<std::size_t> syntax::hex(std::size_t most) {
  return {fmt::format("0x0 to {:#x}", most), [=](const std::string& text) -> std::optional<std::size_t> {
            const std::string lower = lower_case(text);
            if (!lower.starts_with("0x")) return std::nullopt;
            return within<std::size_t>(host::to_number(lower, 16), 0, most);
          }};
}

Syntax<std::size_t> syntax::or_auto(const Syntax<std::size_t>& plain, std::size_t automatic) {
  return {"auto, or " + plain.accepted, [automatic, parse = plain.parse](const std::string& text) {
            return lower_case(text) == "auto" ? automatic : parse(text);
          }};
}

Syntax<double> syntax::seconds(double least, double most) {
  return {fmt::format("a time in m, s or ms, from {}s to {}s", least, most), [=](const std::string& text) {
            return within(scan<double>(ucs_config_sscanf_time, text), least, most);
          }};
}

Syntax<std::string> syntax::path() {
  return {"a path", [](const std::string& text) { return std::optional(text); }};
}

std::string unquoted(std::string_view text) {
  text = host::trim(text);
  if (text.size() >= 2 && text.front() == text.back() && (text.front() == '"' || text.front() == '\''))
    text = host::trim(text.substr(1, text.size() - 2));
  return std::string(text);
}

SettingFields::SettingFields(std::vector<Field> rows)
    : rows_(std::move(rows)), entry_(entry("skua", {this})) {}

ucs_config_global_list_entry_t SettingFields::entry(const char* name,
                                                    std::initializer_list<const SettingFields*> tables) {
  std::vector<ucs_config_field_t> fields;
  for (const SettingFields* table : tables) {
    if (table == nullptr) continue;
    for (const Field& row : table->rows_) {
      ucs_config_field_t field{row.name, row.default_value, row.help, fields.size() * sizeof(char*),
                               UCS_CONFIG_TYPE_STRING};
      field.parser.arg = row.accepted.c_str();  // what `ucx_info -f` prints as the syntax
      fields.push_back(field);
    }
  }
  ucs_config_global_list_entry_t made{};
  made.name = name;
  made.prefix = kPrefix;
  made.table = new ucs_config_field_t[fields.size() + 1]{};
  made.size = std::max<std::size_t>(fields.size(), 1) * sizeof(char*);
  std::ranges::copy(fields, made.table);
  return made;
}

void SettingFields::parse_into(const void* texts, void* values) const {
  const auto* text = static_cast<const char* const*>(texts);
  for (const Field& row : rows_) {
    const std::string given = unquoted(*text != nullptr ? *text : "");
    ++text;
    if (!given.empty() && row.assign(given, values)) continue;
    row.assign(row.default_value, values);
    const std::string setting = fmt::format("UCX_{}{}={:.200}", kPrefix, row.name, given);
    if (!given.empty() && log::first_time(setting)) {
      log::warn("{} is not valid, so the default ({}) holds; give {}", setting,
                *row.default_value != '\0' ? row.default_value : "none", row.accepted);
    }
  }
}

void SettingFields::read_into(void* values) const {
  std::vector<char*> texts(rows_.size());
  ucs_config_global_list_entry_t entry = entry_;
  const bool found = ucs_config_parser_fill_opts(texts.data(), &entry, UCS_DEFAULT_ENV_PREFIX, 0) == UCS_OK;
  if (!found) std::ranges::fill(texts, nullptr);
  parse_into(texts.data(), values);
  if (found) ucs_config_parser_release_opts(texts.data(), entry.table);
}

}  // namespace skua
