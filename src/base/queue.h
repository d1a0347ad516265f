#pragma once

#include <cstddef>
#include <deque>

namespace skua {

// A first-in, first-out list through the items' own `next` pointers. An item is in one at a time.
template <class Item>
class Queue {
 public:
  bool empty() const { return head_ == nullptr; }
  std::size_t size() const { return size_; }
  Item& front() const { return *head_; }

  void push(Item& item) {
    item.next = nullptr;
    if (head_ == nullptr) {
      head_ = &item;
    } else {
      tail_->next = &item;
    }
    tail_ = &item;
    ++size_;
  }

  void push_front(Item& item) {
    if (head_ == nullptr) tail_ = &item;
    item.next = head_;
    head_ = &item;
    ++size_;
  }

  Item& pop() {
    Item& item = *head_;
    head_ = static_cast<Item*>(item.next);
    --size_;
    return item;
  }

  // Removes the items that `leaves` is true for. It may reuse them at once.
  template <class Predicate>
  void remove_if(Predicate leaves) {
    for (std::size_t left = size_; left > 0; --left) {
      if (Item& item = pop(); !leaves(item)) push(item);
    }
  }

 private:
  Item* head_ = nullptr;
  Item* tail_ = nullptr;
  std::size_t size_ = 0;
};

// Items that are reused and never move, so that steady traffic allocates nothing.
template <class Item>
class Recycler {
 public:
  // A reused item is as it was given back.
  Item& take() { return idle_.empty() ? all_.emplace_back() : idle_.pop(); }
  void give_back(Item& item) { idle_.push_front(item); }
  std::deque<Item>& all() { return all_; }

 private:
  std::deque<Item> all_;
  Queue<Item> idle_;
};

}  // namespace skua
