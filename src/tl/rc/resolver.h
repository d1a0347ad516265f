#pragma once

#include <deque>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

namespace skua::rc {

// Threads for making address handles. On RoCE the kernel resolves a neighbour for one, which takes a second
// where nobody answers, so neither the worker nor UCX's asynchronous thread may wait for it. They exist only
// while there is work.
class Resolver {
 public:
  Resolver() = default;
  Resolver(const Resolver&) = delete;
  Resolver& operator=(const Resolver&) = delete;
  ~Resolver() { stop(); }

  // A retry waits for all first tries, so that dead paths do not hold up live ones.
  void run(std::function<void()> job, bool is_retry);

  // Waits for the jobs that have started, and drops all others, later ones too.
  void stop();

 private:
  struct Thread {
    std::thread thread;
    bool finished = false;
  };

  void work(Thread& self);

  std::mutex mutex_;
  std::deque<std::function<void()>> first_tries_;
  std::deque<std::function<void()>> retries_;
  std::list<Thread> threads_;
  bool stopped_ = false;
};

}  // namespace skua::rc
