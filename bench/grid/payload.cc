#include "grid/payload.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "config.h"

namespace skua::bench {
namespace {

constexpr std::size_t kWordsInPiece = 1 << 15;
constexpr std::uint64_t kNobody = 1 << 16;

}  // namespace

#ifndef HAVE_CUDA
std::unique_ptr<Kernel> load_kernel() {
  throw std::runtime_error("this program was built without the headers for cuda");
}
#endif

Payload::Payload(Memory memory, std::size_t size, Kernel* kernel)
    : source(memory, size + kShifts * kShiftUnit), destination(memory, size), kernel_(kernel) {
  fill(destination, kNobody, {});
}

void Payload::fill(Buffer& buffer, std::uint64_t peer, Words words) {
  if (kernel_ != nullptr) return kernel_->fill(buffer, peer, words);
  std::vector<std::uint64_t> piece;
  for (std::size_t done = 0; done < buffer.size(); done += 8 * piece.size()) {
    piece.resize(std::min(kWordsInPiece, (buffer.size() - done) / 8));
    for (std::size_t i = 0; i < piece.size(); ++i) piece[i] = words.at(peer, done + 8 * i);
    buffer.upload(done, std::as_bytes(std::span(piece)));
  }
}

void Payload::check(std::span<const Message> messages, std::size_t size, std::size_t shift,
                    Words words) const {
  if (kernel_ == nullptr) {
    for (const Message& message : messages) check_on_cpu(message, size, shift, words);
  } else if (const Message* wrong = kernel_->check(destination, messages, size, shift, words)) {
    check_on_cpu(*wrong, size, shift, words);
    throw std::runtime_error("wrong bytes: a message landed after its transfer had completed");
  }
}

void Payload::check_on_cpu(const Message& message, std::size_t size, std::size_t shift, Words words) const {
  std::vector<std::uint64_t> piece;
  for (std::size_t done = 0; done < size; done += 8 * piece.size()) {
    piece.resize(std::min(kWordsInPiece, (size - done) / 8));
    destination.download(message.to + done, std::as_writable_bytes(std::span(piece)));
    for (std::size_t i = 0; i < piece.size(); ++i) {
      if (piece[i] == words.at(message.peer, message.from + shift + done + 8 * i)) continue;
      throw std::runtime_error("wrong bytes: from byte " + std::to_string(done + 8 * i) +
                               " of the message for offset " + std::to_string(message.to));
    }
  }
}

}  // namespace skua::bench
