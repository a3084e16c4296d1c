// Integer mixing. Initial rows and stochastic rounding derive from these bits, so they are part
// of the format: see docs/format.md.
#pragma once

#include <cstdint>

#include "common/portable.h"

namespace ssdtable {

inline constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;

// The finaliser of SplitMix64, a bijection.
SSDTABLE_PORTABLE uint64_t mix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

// The finaliser of MurmurHash3, a bijection that vectorises well.
SSDTABLE_PORTABLE uint32_t mix32(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6B;
  x = (x ^ (x >> 13)) * 0xC2B2AE35;
  return x ^ (x >> 16);
}

// The `counter`th value of the random stream named `key`.
SSDTABLE_PORTABLE uint64_t draw(uint64_t key, uint64_t counter) {
  return mix64(key ^ ((counter + 1) * kGolden));
}

// Names a table's random streams. A shard has the key of the whole table and its place in it.
struct Stream {
  uint64_t key;
  int64_t row_offset;
  int64_t column_offset;

  SSDTABLE_PORTABLE uint64_t row_key(int64_t id) const {
    return draw(key, uint64_t(id) + uint64_t(row_offset));
  }
};

}  // namespace ssdtable
