// The summary of all the values in a Ring, kept up to date as they slide through it.
//
// The ring is cut into blocks, with a binary tree of summaries over them. The head lies in the
// "open" block, so the window, oldest first, is
//
//     the old rest of the open block | every other block | the new start of the open block
//              oldest_[i]                   middle_                     newest_
//
// A push changes only the two ends, and the tree is visited once per block. Every part depends on
// the ring's slots and head alone, so a restored ring gives the same bits.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "paceline/stats/ring.hpp"

namespace paceline::detail {

template <class Summariser>
class RingSummary {
 public:
  using Summary = typename Summariser::Summary;

  explicit RingSummary(std::size_t capacity) : oldest_(std::min(capacity, kBlock) + 1) {
    while (leaves_ * kBlock < capacity) leaves_ *= 2;
    tree_.resize(2 * leaves_);
  }

  Summary whole(const Ring& ring) const {
    const Summary& oldest = oldest_[ring.head() % kBlock];
    if (Summariser::kIsFixed && ring.full()) return merge(oldest, newest_);
    return merge(merge(oldest, middle_), newest_);
  }

  // To be called after each ring.push(value).
  void pushed(const Ring& ring, double value) {
    summariser_.append(newest_, value);
    if (ring.head() % kBlock != 0) return;
    open_block(ring.head() / kBlock);
    summarise_oldest(ring, ring.head());
  }

  // How many of the next `count` values will_push() can take: whole blocks, from the head of a full
  // ring and short of its last slot.
  static std::size_t in_whole_blocks(const Ring& ring, std::size_t count) {
    if (!ring.full() || ring.head() % kBlock != 0) return 0;
    return std::min(count, ring.capacity() - 1 - ring.head()) / kBlock * kBlock;
  }

  // In place of pushed() for so many values, and called before the ring takes them. Once it has
  // taken i of them, for i from 0 to `count`, whole() is the merge of oldest[i] and newest[i].
  template <class Columns>
  void will_push(const Ring& ring, const double* values, std::size_t count, Columns& oldest,
                 Columns& newest) {
    static_assert(Summariser::kIsFixed);
    for (std::size_t first = 0; first < count; first += kBlock) {
      Summary rest = middle_, start;
      for (std::size_t i = 0; i < kBlock; ++i) {
        const std::size_t back = first + kBlock - 1 - i;
        summariser_.prepend(rest, ring[ring.head() + back]);
        oldest.set(back, rest);
        newest.set(first + i, start);
        summariser_.append(start, values[first + i]);
      }
      newest_ = start;
      open_block(open_ + 1);
    }
    summarise_oldest(ring, ring.head() + count);
    oldest.set(count, oldest_[0]);
    newest.set(count, newest_);
  }

  // To be called before ring.clear(). Costs no more than the pushes since the last call did.
  void clear(const Ring& ring) {
    std::size_t last = leaves_ + (ring.full() ? leaves_ - 1 : ring.head() / kBlock);
    for (std::size_t first = leaves_; first > 0; first /= 2, last /= 2) {
      std::fill(tree_.data() + first, tree_.data() + last + 1, Summary{});
    }
    if (ring.full()) std::fill(oldest_.begin(), oldest_.end(), Summary{});
    middle_ = newest_ = Summary{};
    open_ = 0;
    summariser_ = {};
  }

  // Summarises a full ring from nothing, after pushes that it was not told of.
  void rebuild(Summariser summariser, const Ring& ring) {
    summariser_ = summariser;
    open_ = ring.head() / kBlock;
    for (std::size_t first = 0; first < ring.capacity(); first += kBlock) {
      tree_[leaves_ + first / kBlock] =
          summarise(ring, first, std::min(first + kBlock, ring.capacity()));
    }
    for (std::size_t node = leaves_; node-- > 1;) merge_children(node);
    newest_ = summarise(ring, open_ * kBlock, ring.head());
    summarise_middle();
    summarise_oldest(ring, ring.head());
  }

  const Summariser& summariser() const { return summariser_; }

  // Summarises anew only the blocks that hold a value which `summariser` treats differently.
  void switch_to(Summariser summariser, const Ring& ring) {
    summariser_ = summariser;
    if (!summariser_.holds(newest_)) newest_ = summarise(ring, open_ * kBlock, ring.head());
    if (!summariser_.holds(oldest_[ring.head() % kBlock])) summarise_oldest(ring, ring.head());
    if (!summariser_.holds(middle_)) {
      for (std::size_t node = leaves_ + open_; node > 1; node /= 2) {
        if (!summariser_.holds(tree_[node ^ 1])) mend(ring, node ^ 1);
      }
      summarise_middle();
    }
  }

 private:
  static constexpr std::size_t kBlock = 16;

  void open_block(std::size_t next) {
    std::size_t closed = leaves_ + open_;
    open_ = next;
    tree_[closed] = newest_;
    // Nodes above the open block are never read, so each is merged only as the head leaves it.
    for (std::size_t open = leaves_ + open_; (closed /= 2) != (open /= 2);) merge_children(closed);
    newest_ = Summary{};
    summarise_middle();
  }

  void merge_children(std::size_t node) {
    tree_[node] = merge(tree_[2 * node], tree_[2 * node + 1]);
  }

  // Requires a node that does not hold.
  void mend(const Ring& ring, std::size_t node) {
    if (node >= leaves_) {
      const std::size_t first = (node - leaves_) * kBlock;
      tree_[node] = summarise(ring, first, std::min(first + kBlock, ring.capacity()));
    } else {
      // Mostly just one child needs it, and which cannot be predicted, so it is found by adding.
      const bool left_holds = summariser_.holds(tree_[2 * node]);
      const bool right_holds = summariser_.holds(tree_[2 * node + 1]);
      mend(ring, 2 * node + left_holds);
      if (left_holds == right_holds) mend(ring, 2 * node + 1);
      merge_children(node);
    }
  }

  Summary summarise(const Ring& ring, std::size_t first, std::size_t last) const {
    Summary summary;
    for (std::size_t slot = first; slot < last; ++slot) summariser_.append(summary, ring[slot]);
    return summary;
  }

  void summarise_oldest(const Ring& ring, std::size_t head) {
    if (!ring.full()) return;
    const std::size_t first = open_ * kBlock;
    // Where the middle cannot change before the next block, it is taken in here, for nothing.
    Summary rest = Summariser::kIsFixed ? middle_ : Summary{};
    for (std::size_t slot = std::min(first + kBlock, ring.capacity()); slot-- > head;) {
      summariser_.prepend(rest, ring[slot]);
      oldest_[slot - first] = rest;
    }
  }

  void summarise_middle() {
    Summary before, after;  // The blocks on either side of the open one. Those after it are older.
    for (std::size_t node = leaves_ + open_; node > 1; node /= 2) {
      if (node % 2) {
        before = merge(tree_[node - 1], before);
      } else {
        after = merge(after, tree_[node + 1]);
      }
    }
    middle_ = merge(after, before);
  }

  Summariser summariser_;
  std::size_t leaves_ = 1;
  std::size_t open_ = 0;
  std::vector<Summary> tree_;    // Node n has the children 2n and 2n + 1.
  std::vector<Summary> oldest_;  // From each slot of the open block to its end.
  Summary middle_, newest_;
};

}  // namespace paceline::detail
