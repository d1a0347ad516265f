#pragma once

#include <cstdint>
#include <string>

namespace skua::md {

struct Reason {
  enum class Kind : std::uint8_t {
    cannot,   // rules something out
    chosen,   // a setting rules it out
    warning,  // may fail or be slow
    unknown,  // could not be found out, so it is tried
  };

  std::string code;  // stable; explained in docs/troubleshooting.md
  std::string text;
  std::string fix;
  Kind kind = Kind::cannot;

  bool operator==(const Reason&) const = default;
  bool excludes() const { return kind == Kind::cannot || kind == Kind::chosen; }
};

constexpr const char* name_of(Reason::Kind kind) {
  constexpr const char* names[] = {"cannot", "chosen", "warning", "unknown"};
  return names[static_cast<int>(kind)];
}

// Every code is made by one of these, from a literal: a test finds them so, and looks for each in the manual.
inline Reason cannot(const char* code, std::string text, std::string fix) {
  return {code, std::move(text), std::move(fix), Reason::Kind::cannot};
}

inline Reason chosen(const char* code, std::string text, std::string fix) {
  return {code, std::move(text), std::move(fix), Reason::Kind::chosen};
}

inline Reason warning(const char* code, std::string text, std::string fix) {
  return {code, std::move(text), std::move(fix), Reason::Kind::warning};
}

inline Reason unknown(const char* code, std::string text, std::string fix) {
  return {code, std::move(text), std::move(fix), Reason::Kind::unknown};
}

}  // namespace skua::md
