#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#include "cache/row_set.h"
#include "common/buffer.h"
#include "common/portable.h"

namespace ssdtable {

// Maps a row's hash to its slot, in a fixed number of bytes: linear probing, at most two thirds
// full. The slot holds the id, so no id is reserved to mean "empty".
//
// A run of entries is in order of their homes (Robin Hood hashing), so hardly any is far from its
// own, and `guess` needs no branch.
class SlotIndex {
 public:
  static int64_t bytes(int64_t slots) { return entries(slots) * int64_t(sizeof(Entry)); }

  explicit SlotIndex(int64_t slots) : entries_(entries(slots)) {}

  // GCC drops a call to a function that only prefetches, unless it has inlined it first.
  SSDTABLE_INLINE void prefetch(uint32_t hash) const {
    __builtin_prefetch(near(hash));
    __builtin_prefetch(near(hash) + kNear - 1);
  }

  // Nearly always the slot, if there is one. It may be kNoSlot or any number above that.
  int32_t guess(uint32_t hash) const {
    using Words = uint32_t __attribute__((vector_size(16)));  // two entries
    Words pairs[kNear / 2], found = {};
    std::memcpy(pairs, near(hash), sizeof pairs);
    for (const Words pair : pairs) {
      const auto same = Words(pair == hash);
      found |= pair & Words{same[0], same[0], same[2], same[2]};
    }
    return int32_t(found[1] | found[3]) - 1;
  }

  template <class Matches>
  int32_t find(uint32_t hash, Matches matches) const {
    for (int64_t at = home(hash); !entries_[at].empty(); at = next(at)) {
      if (entries_[at].hash == hash && matches(entries_[at].slot())) return entries_[at].slot();
    }
    return kNoSlot;
  }

  void insert(uint32_t hash, int32_t slot) {
    int64_t at = home(hash);
    for (int64_t steps = 0; !entries_[at].empty() && displacement(at) >= steps; ++steps) {
      at = next(at);
    }
    for (Entry moved{hash, slot + 1}; !moved.empty(); at = next(at)) std::swap(moved, entries_[at]);
  }

  // Later entries of the run move back into the hole, so lookups never meet a tombstone.
  void erase(uint32_t hash, int32_t slot) {
    int64_t hole = home(hash);
    while (entries_[hole].slot() != slot) hole = next(hole);
    for (int64_t at = next(hole); !entries_[at].empty() && displacement(at) > 0; at = next(at)) {
      entries_[hole] = entries_[at];
      hole = at;
    }
    entries_[hole] = {};
  }

 private:
  struct Entry {
    uint32_t hash;
    int32_t slot_plus_one;  // so that untouched pages are empty entries

    bool empty() const { return slot_plus_one == 0; }
    int32_t slot() const { return slot_plus_one - 1; }
  };

  static constexpr int64_t kNear = 8;  // entries, which span two cache lines at most

  static int64_t entries(int64_t slots) { return std::max(slots + slots / 2 + 1, kNear); }
  int64_t home(uint32_t hash) const { return int64_t(uint64_t(hash) * entries_.size() >> 32); }
  int64_t next(int64_t at) const { return at + 1 == entries_.size() ? 0 : at + 1; }
  int64_t displacement(int64_t at) const {
    const int64_t steps = at - home(entries_[at].hash);
    return steps >= 0 ? steps : steps + entries_.size();
  }
  const Entry* near(uint32_t hash) const {
    return &entries_[std::min(home(hash), entries_.size() - kNear)];
  }

  Pages<Entry> entries_;
};

}  // namespace ssdtable
