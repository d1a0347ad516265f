#include "base/host/text.h"

#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <charconv>
#include <string>

namespace skua::host {
namespace {

constexpr std::size_t kChunk = std::size_t{32} << 10;

constexpr bool is_blank(char c) { return c == ' ' || (c >= '\t' && c <= '\r'); }

Error damaged(std::string_view why) { return fail(UCS_ERR_INVALID_PARAM, "{}", why); }

// Reads in whole chunks, so that a format's mark is never split, and enforces the size limit.
class Chunks {
 public:
  Chunks(const Input& input, std::size_t limit) : input_(input), limit_(limit), buffer_(kChunk, '\0') {}

  Result<std::string_view> next() {
    std::size_t size = 0;
    while (!ended_ && size < kChunk) {
      const auto count = input_(std::span(buffer_).subspan(size));
      SKUA_TRY(count);
      ended_ = *count == 0;
      size += *count;
    }
    total_ += size;
    if (total_ > limit_) return fail(UCS_ERR_EXCEEDS_LIMIT, "larger than {}", format_bytes(limit_));
    return std::string_view(buffer_.data(), size);
  }

 private:
  const Input& input_;
  std::size_t limit_;
  std::string buffer_;
  std::size_t total_ = 0;
  bool ended_ = false;
};

class Inflater {
 public:
  Inflater(Chunks& source, std::string_view first) : source_(source) {
    ready_ = inflateInit2(&stream_, 16 + MAX_WBITS) == Z_OK;
    supply(first);
  }
  Inflater(const Inflater&) = delete;
  Inflater& operator=(const Inflater&) = delete;
  ~Inflater() { inflateEnd(&stream_); }

  Result<std::size_t> read(std::span<char> buffer) {
    if (!ready_) return fail(UCS_ERR_NO_MEMORY, "zlib did not start");
    stream_.next_out = reinterpret_cast<Bytef*>(buffer.data());
    stream_.avail_out = static_cast<uInt>(buffer.size());
    while (stream_.avail_out == buffer.size()) {
      if (stream_.avail_in == 0) {
        const auto chunk = source_.next();
        SKUA_TRY(chunk);
        supply(*chunk);
      }
      if (member_ended_) {
        // Like gzip, go on to a further member and ignore padding.
        if (stream_.avail_in == 0 || *stream_.next_in != 0x1f) break;
        inflateReset(&stream_);
      }
      const int status = inflate(&stream_, Z_NO_FLUSH);
      member_ended_ = status == Z_STREAM_END;
      if (status == Z_BUF_ERROR) return damaged("gzip data is cut short");
      if (status != Z_OK && !member_ended_) return damaged("gzip data is damaged");
    }
    return buffer.size() - stream_.avail_out;
  }

 private:
  void supply(std::string_view chunk) {
    stream_.next_in = reinterpret_cast<const Bytef*>(chunk.data());
    stream_.avail_in = static_cast<uInt>(chunk.size());
  }

  Chunks& source_;
  z_stream stream_{};
  bool ready_ = false;
  bool member_ended_ = false;
};

class LineSplitter {
 public:
  explicit LineSplitter(const std::function<bool(Line)>& take) : take_(take) {}

  // False once the reader has had enough.
  Result<bool> feed(std::string_view text) {
    constexpr char kDosEnd = 0x1a;
    const auto is_control = [](char c) { return static_cast<unsigned char>(c) < ' ' && c != '\t'; };
    while (!text.empty()) {
      const std::size_t length = std::ranges::find_if(text, is_control) - text.begin();
      line_.append(text.substr(0, std::min(length, kLongestLine - line_.size())));
      if (length == text.size()) break;
      if (!is_blank(text[length]) && text[length] != kDosEnd) return damaged("not text in ASCII or UTF-8");
      if (!emit(true)) return false;
      text.remove_prefix(length + 1);
    }
    return true;
  }

  Result<> finish() {
    emit(false);
    if (!any_) return damaged("empty");
    return {};
  }

 private:
  bool emit(bool terminated) {
    const std::string_view text = trim(line_);
    any_ = any_ || !text.empty();
    const bool more = text.empty() || take_({text, terminated});
    line_.clear();
    return more;
  }

  const std::function<bool(Line)>& take_;
  std::string line_;
  bool any_ = false;
};

Result<> split(Chunks& chunks, std::string_view chunk, const std::function<bool(Line)>& take) {
  LineSplitter splitter(take);
  if (chunk.starts_with("\xef\xbb\xbf")) chunk.remove_prefix(3);  // it would hide the first line
  while (!chunk.empty()) {
    const auto more = splitter.feed(chunk);
    SKUA_TRY(more);
    if (!*more) return {};
    const auto next = chunks.next();
    SKUA_TRY(next);
    chunk = *next;
  }
  return splitter.finish();
}

}  // namespace

Input input_of(std::string_view bytes) {
  return [bytes](std::span<char> buffer) mutable -> Result<std::size_t> {
    const std::size_t count = bytes.copy(buffer.data(), buffer.size());
    bytes.remove_prefix(count);
    return count;
  };
}

Result<> for_each_line(const Input& input, std::size_t limit, const std::function<bool(Line)>& take) {
  Chunks raw(input, limit);
  const auto first = raw.next();
  SKUA_TRY(first);
  if (!first->starts_with("\x1f\x8b")) return split(raw, *first, take);

  Inflater inflater(raw, *first);
  const Input inflate = [&](std::span<char> buffer) { return inflater.read(buffer); };
  Chunks inflated(inflate, limit);
  const auto start = inflated.next();
  SKUA_TRY(start);
  return split(inflated, *start, take);
}

std::string_view trim(std::string_view text) {
  while (!text.empty() && is_blank(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_blank(text.back())) text.remove_suffix(1);
  return text;
}

std::string_view take_word(std::string_view& text) {
  text = trim(text);
  const auto end = std::ranges::find_if(text, [](char c) { return is_blank(c); });
  const std::string_view word(text.begin(), end);
  text = trim(text.substr(word.size()));
  return word;
}

std::optional<std::uint64_t> to_number(std::string_view text, int base) {
  if (base == 16 && text.starts_with("0x")) text.remove_prefix(2);
  std::uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number, base);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

std::string format_bytes(std::uint64_t bytes) {
  constexpr const char* units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto value = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; value >= 1024; ++unit) value /= 1024;
  return fmt::format("{:.4g} {}", value, units[unit]);
}

}  // namespace skua::host
