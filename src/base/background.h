#pragma once

#include <functional>
#include <memory>
#include <thread>
#include <utility>

// Work that may block for long, such as a driver call that waits for the application's kernels, and so
// must stay off the progress path. One thread runs it in order, and exists only while there is some.
namespace skua::background {

// `work` must own all that it uses. At exit, work that has not started is dropped.
void run(std::function<void()> work) noexcept;

// Destroys `object` in the background.
template <class Owner>
void dispose(Owner object) noexcept {
  run([held = std::make_shared<Owner>(std::move(object))]() mutable { *held = Owner(); });
}

// Waits for all work so far. Not for the progress path, nor for the work itself.
void drain() noexcept;

// Whether the caller is such work.
bool is_current_thread() noexcept;

// A named thread that takes none of the application's signals.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace skua::background
