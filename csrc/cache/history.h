#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "common/buffer.h"
#include "common/portable.h"

namespace ssdtable {

// Remembers rows that have no slot, four for each slot: their counts, so that a row which keeps
// coming back earns its place, and their announcements, so that it is kept once it is read.
// Rows are known by a short fingerprint: a collision costs a little hit rate.
class History {
 public:
  struct Memory {
    int count;
    int awaited;
  };

  static int64_t bytes(int64_t slots) { return slots * int64_t(sizeof(Bucket)); }

  explicit History(int64_t slots) : buckets_(slots) {}

  SSDTABLE_INLINE void prefetch(uint64_t hash) const { __builtin_prefetch(&bucket(hash)); }

  // Takes the place of the bucket's least valuable entry.
  void remember(uint64_t hash, Memory memory) {
    *std::ranges::min_element(bucket(hash), {}, [](uint16_t entry) { return entry & 0xFF; }) =
        uint16_t(fingerprint(hash) | std::min(memory.awaited, 7) << 5 |
                 std::min(memory.count, kCountMask));
  }

  // Returns what is known of the row, and forgets it.
  Memory recall(uint64_t hash) {
    for (uint16_t& entry : bucket(hash)) {
      if ((entry & 0xFF00) != fingerprint(hash)) continue;
      const Memory memory{entry & kCountMask, entry >> 5 & 7};
      entry = 0;
      return memory;
    }
    return {0, 0};
  }

  // Halves the counts, and drops announcements that may never be followed up.
  void age() {
    for (int64_t i = 0; i < buckets_.size(); ++i) {
      for (uint16_t& entry : buckets_[i]) {
        entry = uint16_t((entry & 0xFF00) | (entry & kCountMask) / 2);
      }
    }
  }

 private:
  // An entry is 8 bits of fingerprint, 3 of `awaited` and 5 of `count`.
  using Bucket = std::array<uint16_t, 4>;
  static constexpr int kCountMask = 0x1F;

  static int fingerprint(uint64_t hash) { return int(hash & 0xFF00); }
  Bucket& bucket(uint64_t hash) const { return buckets_[(hash >> 32) * buckets_.size() >> 32]; }

  Pages<Bucket> buckets_;
};

}  // namespace ssdtable
