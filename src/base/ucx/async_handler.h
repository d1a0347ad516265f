#pragma once

#include <atomic>
#include <chrono>
#include <functional>

#include "base/file_descriptor.h"
#include "base/fork.h"
#include "base/result.h"

namespace skua::ucx {

// Runs a function on UCX's asynchronous thread while a descriptor is readable. The destructor waits for a
// call that is under way, so its caller must hold no lock that the function takes.
class AsyncHandler {
 public:
  AsyncHandler() = default;
  AsyncHandler(const AsyncHandler&) = delete;
  AsyncHandler& operator=(const AsyncHandler&) = delete;
  ~AsyncHandler();

  Result<> start(int fd, std::function<void()> handle);

 private:
  int fd_ = -1;
  std::function<void()> handle_;
  ProcessMark mark_;
  // UCX waits for a call in a way that ThreadSanitizer cannot see.
  std::atomic<bool> called_ = false;
};

// The same, at each interval.
class AsyncTimer {
 public:
  Result<> start(std::chrono::milliseconds interval, std::function<void()> tick);

 private:
  FileDescriptor timer_;
  AsyncHandler handler_;
};

}  // namespace skua::ucx
