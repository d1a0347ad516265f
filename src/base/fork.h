#pragma once

// GPU drivers do not survive fork(). A child leaves what it inherited alone, for it is still its parent's.
namespace skua {

// Tells a process from its children.
class ProcessMark {
 public:
  ProcessMark();

  // Whether the mark was made before a fork() of which this process is the child.
  bool inherited() const { return generation_ != current_generation; }

 private:
  static unsigned current_generation;  // changes only in a child, while it has one thread

  unsigned generation_;
};

}  // namespace skua
