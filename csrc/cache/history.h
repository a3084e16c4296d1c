#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "common/buffer.h"

namespace ssdtable {

// Remembers the counts of evicted rows, four for each slot, so that a row which keeps coming back
// earns its place. Rows are known by a short fingerprint: a collision costs a little hit rate.
class History {
 public:
  static int64_t bytes(int64_t slots) { return slots * int64_t(sizeof(Bucket)); }

  explicit History(int64_t slots) : buckets_(slots) {}

  void prefetch(uint64_t hash) const { __builtin_prefetch(&bucket(hash)); }

  // Takes the place of the bucket's lowest count.
  void remember(uint64_t hash, int count) {
    *std::ranges::min_element(bucket(hash), {}, count_of) =
        uint16_t(fingerprint(hash) | std::min(count, kCountMask));
  }

  // Returns the row's count, or zero, and forgets it.
  int recall(uint64_t hash) {
    for (uint16_t& entry : bucket(hash)) {
      if ((entry & ~kCountMask) != fingerprint(hash)) continue;
      const int count = count_of(entry);
      entry = 0;
      return count;
    }
    return 0;
  }

  void halve() {
    for (int64_t i = 0; i < buckets_.size(); ++i) {
      for (uint16_t& entry : buckets_[i]) {
        entry = uint16_t((entry & ~kCountMask) | count_of(entry) / 2);
      }
    }
  }

 private:
  using Bucket = std::array<uint16_t, 4>;
  static constexpr int kCountMask = 0x3F;

  static int count_of(uint16_t entry) { return entry & kCountMask; }
  static int fingerprint(uint64_t hash) { return int(hash & 0xFFFF) & ~kCountMask; }
  Bucket& bucket(uint64_t hash) const { return buckets_[(hash >> 32) * buckets_.size() >> 32]; }

  Pages<Bucket> buckets_;
};

}  // namespace ssdtable
