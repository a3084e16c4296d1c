#pragma once

#include <bit>
#include <cstdint>
#include <vector>

namespace ssdtable {

// A hash set of indices into an array that the caller keeps. At four bytes an entry, the set for
// a batch stays in the processor's cache.
class IndexSet {
 public:
  static constexpr int32_t kAbsent = -1;

  explicit IndexSet(int64_t most)
      : shift_(std::countl_zero(uint64_t(most) * 2 + 1)),
        entries_(size_t(1) << (64 - shift_), kAbsent) {}

  // The entry whose index satisfies `matches`, or the absent entry where that index belongs.
  // Only the high bits of `hash` are used.
  template <class Matches>
  int32_t& entry(uint64_t hash, Matches matches) {
    size_t at = hash >> shift_;
    while (entries_[at] != kAbsent && !matches(entries_[at])) at = (at + 1) & (entries_.size() - 1);
    return entries_[at];
  }

 private:
  int shift_;
  std::vector<int32_t> entries_;
};

}  // namespace ssdtable
