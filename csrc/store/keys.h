// A key is a table number and an id, encoded so that byte order is numeric order.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <span>

#include "common/buffer.h"
#include "common/matrix.h"

namespace ssdtable {

static_assert(std::endian::native == std::endian::little, "stored rows are little-endian");

inline constexpr int64_t kKeyBytes = 12;
// In an array of value lengths: no value has been found for this key.
inline constexpr int32_t kMissing = -1;

struct Key {
  uint32_t table;
  int64_t id;

  auto operator<=>(const Key&) const = default;

  void encode(uint8_t* out) const {
    const uint32_t high = __builtin_bswap32(table);
    const uint64_t low = __builtin_bswap64(uint64_t(id) ^ kSignBit);
    std::memcpy(out, &high, 4);
    std::memcpy(out + 4, &low, 8);
  }

  static Key decode(const uint8_t* bytes) {
    uint32_t high;
    uint64_t low;
    std::memcpy(&high, bytes, 4);
    std::memcpy(&low, bytes + 4, 8);
    return {__builtin_bswap32(high), int64_t(__builtin_bswap64(low) ^ kSignBit)};
  }

  static constexpr uint64_t kSignBit = uint64_t(1) << 63;
};

// The indices of `keys` in key order. Equal keys keep their order.
Buffer<int64_t> key_order(ConstBytes keys);

struct Write {
  ConstBytes keys;
  ConstBytes values;
};

// Answers those of `keys` that `writes` hold, as an engine's get() would.
// The last write of a key wins.
void find_in_writes(ConstBytes keys, std::span<const Write> writes, Bytes values, int32_t* lengths);

}  // namespace ssdtable
