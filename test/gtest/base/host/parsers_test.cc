#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>
#include <zlib.h>

#include <algorithm>
#include <random>

#include "base/host/gid.h"
#include "base/host/kernel.h"
#include "base/host/pci.h"

namespace skua::host {
namespace {

// RapidCheck supplies seeds, from its own in RC_PARAMS; a generator of its for each shape compiles slowly.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}

  std::size_t below(std::size_t limit) { return engine_() % limit; }
  bool flip() { return below(2) == 0; }
  std::string one_of(std::initializer_list<const char*> choices) {
    return std::data(choices)[below(choices.size())];
  }
  template <class T>
  void shuffle(std::vector<T>& items) {
    std::shuffle(items.begin(), items.end(), engine_);
  }

  // Hands over `bytes` in pieces of any size, as /proc does.
  Input in_pieces(const std::string& bytes) {
    return [this, whole = input_of(bytes)](std::span<char> buffer) {
      return whole(buffer.first(std::min(buffer.size(), 1 + below(flip() ? 3 : 5000))));
    };
  }

 private:
  std::mt19937_64 engine_;
};

std::string gzip(std::string text) {
  z_stream stream{};
  deflateInit2(&stream, 1, Z_DEFLATED, 16 + MAX_WBITS, 8, Z_DEFAULT_STRATEGY);
  std::string packed(deflateBound(&stream, text.size()), '\0');
  stream.next_in = reinterpret_cast<Bytef*>(text.data());
  stream.avail_in = text.size();
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = packed.size();
  deflate(&stream, Z_FINISH);
  packed.resize(stream.total_out);
  deflateEnd(&stream);
  return packed;
}

// As one system or another would save the lines.
std::string save(const std::vector<std::string>& lines, Dice& dice) {
  const std::string end = dice.one_of({"\n", "\r\n", "\r", " \t\n", "\n\n"});
  std::string text;
  for (const std::string& line : lines) text += line + end;
  const std::string bytes = dice.one_of({"", "", "\xef\xbb\xbf"}) + text;
  return dice.flip() ? gzip(bytes) : bytes;
}

std::vector<std::string> config_lines(const KernelConfig& config, Dice& dice) {
  std::vector<std::string> lines{"CONFIG_PCI=y",
                                 "CONFIG_CMDLINE=\"" + std::string(dice.below(9000), 'x') + "\""};
  for (std::size_t left = dice.below(2000); left > 0; --left) {
    const std::string name = dice.one_of({"CONFIG_PCI_P2PDMA", "CONFIG_DMABUF_MOVE_NOTIFY"});
    const std::string decoys[] = {"# " + name + "=y", name + "_X=y", "# " + name + "2 is not set",
                                  "CONFIG_X" + name + "=y", "CONFIG_NOTE=\"" + name + "=y\""};
    lines.push_back(decoys[dice.below(std::size(decoys))]);
  }
  if (config.p2pdma || dice.flip())
    lines.emplace_back(config.p2pdma ? "CONFIG_PCI_P2PDMA=y" : "# CONFIG_PCI_P2PDMA is not set");
  if (config.move_notify == State::yes) lines.emplace_back("CONFIG_DMABUF_MOVE_NOTIFY=y");
  if (config.move_notify == State::no) lines.emplace_back("# CONFIG_DMABUF_MOVE_NOTIFY is not set");
  dice.shuffle(lines);
  lines.insert(lines.begin(), "# Linux/x86 " + config.version + " Kernel Configuration");
  return lines;
}

std::vector<std::string> symbol_lines(const KernelSymbols& symbols, Dice& dice) {
  std::vector<std::string> lines;
  for (std::size_t left = 1 + dice.below(1500); left > 0; --left) {
    lines.push_back(
        dice.one_of({"0000000000000000", "ffffffff81000000", "          (null)"}) + " t " +
        dice.one_of({"dma_pci_p2pdma_supported", "dma_buf_move_notify", "__pfx_pci_p2pdma_distance_many",
                     "dma_buf_invalidate_mappings.cold", "f\t[pci_p2pdma_distance_many]"}));
  }
  if (symbols.p2pdma) lines.emplace_back("0000000000000000 T pci_p2pdma_distance_many");
  if (symbols.move_notify) lines.emplace_back("ffffffffc0000000 T dma_buf_invalidate_mappings\t[backport]");
  dice.shuffle(lines);
  return lines;
}

RC_GTEST_PROP(KernelConfigParser, FindsTheOptionsAmongDecoysWithAnyLineEnds, (std::uint64_t seed)) {
  Dice dice(seed);
  const KernelConfig config{"6.8.4", dice.flip(), static_cast<State>(dice.below(3))};
  const std::string bytes = save(config_lines(config, dice), dice);
  const auto parsed = parse_kernel_config(dice.in_pieces(bytes));
  RC_ASSERT(parsed && *parsed == config);
}

RC_GTEST_PROP(KernelConfigParser, DamagedGzipIsAnErrorOrTheSameAnswer, (std::uint64_t seed)) {
  Dice dice(seed);
  const KernelConfig config{"6.8.4", true, State::yes};
  std::string text;
  for (const std::string& line : config_lines(config, dice)) text += line + "\n";
  std::string bytes = gzip(text);
  RC_ASSERT(!parse_kernel_config(input_of(std::string_view(bytes).substr(0, dice.below(bytes.size())))));
  bytes[dice.below(bytes.size())] ^= static_cast<char>(1 + dice.below(255));
  const auto parsed = parse_kernel_config(input_of(bytes));
  RC_ASSERT(!parsed || *parsed == config);
}

RC_GTEST_PROP(SymbolParser, MatchesWholeNames, (std::uint64_t seed)) {
  Dice dice(seed);
  const KernelSymbols symbols{dice.flip(), dice.flip()};
  const std::string bytes = save(symbol_lines(symbols, dice), dice);
  const auto parsed = parse_kernel_symbols(dice.in_pieces(bytes));
  RC_ASSERT(parsed && *parsed == symbols);
}

RC_GTEST_PROP(SymbolParser, AListCutInsideALineNeverSaysNo, (std::uint64_t seed)) {
  Dice dice(seed);
  std::string text;
  for (const std::string& line : symbol_lines({true, false}, dice)) text += line + "\n";
  text.resize(dice.below(text.size()));
  // A cut in a line's leading blanks is one between lines, which nothing reveals.
  RC_PRE(!text.substr(0, text.find_last_not_of(' ') + 1).ends_with('\n'));
  const auto parsed = parse_kernel_symbols(input_of(text));
  RC_ASSERT(!parsed || parsed->p2pdma);
}

TEST(Lines, AnEndlessInputEndsAtTheLimit) {
  std::size_t given = 0;
  const Input endless = [&](std::span<char> buffer) -> Result<std::size_t> {
    std::ranges::fill(buffer, 'x');
    given += buffer.size();
    return buffer.size();
  };
  const auto read = for_each_line(endless, 1 << 20, [](Line) { return true; });
  ASSERT_FALSE(read);
  EXPECT_EQ(read.error().message, "larger than 1 MiB");
  EXPECT_LT(given, 2U << 20);
}

TEST(KernelVersion, HeaderMustNameTheRelease) {
  const std::tuple<const char*, const char*, bool> rows[] = {{"6.12.9", "6.12.9", true},
                                                             {"6.12.9", "6.12.9-gentoo", true},
                                                             {"6.12.9-gentoo", "6.12.9-gentoo-x86_64", true},
                                                             {"6.12.1", "6.12.10", false},
                                                             {"6.12", "6.12.9", false},
                                                             {"6.13.0-rc1", "6.13.0-rc10", false},
                                                             {"", "6.12.9", false}};
  for (const auto& [version, release, same] : rows)
    EXPECT_EQ(names_release(version, release), same) << version;
}

RC_GTEST_PROP(AcsParser, FollowsTheListAndSurvivesLoops, (std::uint64_t seed)) {
  Dice dice(seed);
  std::string space(4096, '\0');
  const auto put = [&](std::size_t at, std::size_t id, std::size_t next) {
    for (int i = 0; i < 4; ++i) space[at + i] = static_cast<char>((id | next << 20) >> (8 * i));
  };
  std::size_t at = 0x100;
  for (std::size_t left = dice.below(10); left > 0; --left) {
    const std::size_t next = at + 8 + 4 * dice.below(60);
    put(std::exchange(at, next), 1 + dice.below(12), next);
  }
  const std::size_t control = dice.below(128);
  space[at + 6] = static_cast<char>(control);
  put(at, 0x0d, 0);
  RC_ASSERT(*parse_acs(dice.in_pieces(space)) == ((control & 0x2c) != 0 ? State::yes : State::no));
  RC_ASSERT(*parse_acs(input_of(std::string_view(space).substr(0, 64))) == State::unknown);
  put(at, 1, 0);
  RC_ASSERT(*parse_acs(input_of(space)) == State::no);
  put(at, 1, 0x100);
  RC_ASSERT(*parse_acs(input_of(space)) == State::unknown);
}

RC_GTEST_PROP(GidChoice, TakesTheBestKindWhereverItLies, (std::uint64_t seed)) {
  const std::tuple<const char*, bool, int> kinds[] = {{"::ffff:192.0.2.7", true, 0},
                                                      {"2001:db8::7", true, 1},
                                                      {"fe80::7", true, 2},
                                                      {"::ffff:169.254.0.7", true, 2},
                                                      {"::ffff:192.0.2.7", false, 3},
                                                      {"fe80::7", false, 3},
                                                      {"::", true, 4},
                                                      {"fe80::", false, 4}};
  Dice dice(seed);
  std::vector<Gid> table;
  std::pair best{4, -1};
  for (int index = 0, size = static_cast<int>(dice.below(7)); index < size; ++index) {
    const auto& [text, v2, rank] = kinds[dice.below(std::size(kinds))];
    table.push_back({index, parse_gid(text).value_or(GidAddress{}), v2});
    if (rank < best.first) best = {rank, index};
  }
  dice.shuffle(table);
  RC_ASSERT(choose_gid(table).value_or(Gid{-1}).index == best.second);
}

}  // namespace
}  // namespace skua::host
