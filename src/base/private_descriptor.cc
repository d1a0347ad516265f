#include "base/private_descriptor.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <mutex>
#include <set>

namespace skua {
namespace {

struct Descriptors {
  std::mutex mutex;
  std::set<int> open;
};

Descriptors& descriptors();

// The numbers stay taken, because their owners will close them.
void replace_with_duds() {
  const FileDescriptor dud(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
  for (const int fd : descriptors().open) dup3(dud.get(), fd, O_CLOEXEC);
  descriptors().mutex.unlock();
}

Descriptors& descriptors() {
  static Descriptors& all = *[] {
    auto* made = new Descriptors;  // outlives every exit handler
    pthread_atfork([] { descriptors().mutex.lock(); }, [] { descriptors().mutex.unlock(); },
                   replace_with_duds);
    return made;
  }();
  return all;
}

}  // namespace

PrivateDescriptor::PrivateDescriptor(int fd) : fd_(fd) {
  if (!fd_) return;
  const std::lock_guard lock(descriptors().mutex);
  descriptors().open.insert(fd);
}

void PrivateDescriptor::reset() {
  if (!fd_) return;
  const std::lock_guard lock(descriptors().mutex);
  descriptors().open.erase(fd_.get());
  fd_.reset();
}

}  // namespace skua
