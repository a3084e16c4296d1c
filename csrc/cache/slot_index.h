#pragma once

#include <algorithm>
#include <cstdint>

#include "cache/row_set.h"
#include "common/buffer.h"

namespace ssdtable {

// Maps a row's hash to its slot, in a fixed number of bytes: linear probing, at most two thirds
// full. The slot holds the id, so no id is reserved to mean "empty".
class SlotIndex {
 public:
  static int64_t bytes(int64_t slots) { return entries(slots) * int64_t(sizeof(Entry)); }

  explicit SlotIndex(int64_t slots) : entries_(entries(slots)) {}

  // A probe often runs on into the next cache line.
  void prefetch(uint32_t hash) const {
    __builtin_prefetch(&entries_[home(hash)]);
    __builtin_prefetch(&entries_[std::min(home(hash) + 2, entries_.size() - 1)]);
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
    while (!entries_[at].empty()) at = next(at);
    entries_[at] = {hash, slot + 1};
  }

  // Later entries of the run move back into the hole, so lookups never meet a tombstone.
  void erase(uint32_t hash, int32_t slot) {
    int64_t hole = home(hash);
    while (entries_[hole].slot() != slot) hole = next(hole);
    for (int64_t at = next(hole); !entries_[at].empty(); at = next(at)) {
      if (distance(home(entries_[at].hash), at) < distance(hole, at)) continue;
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

  static int64_t entries(int64_t slots) { return slots + slots / 2 + 1; }
  int64_t home(uint32_t hash) const { return int64_t(uint64_t(hash) * entries_.size() >> 32); }
  int64_t next(int64_t at) const { return at + 1 == entries_.size() ? 0 : at + 1; }
  int64_t distance(int64_t from, int64_t to) const {
    return to >= from ? to - from : to - from + entries_.size();
  }

  Pages<Entry> entries_;
};

}  // namespace ssdtable
