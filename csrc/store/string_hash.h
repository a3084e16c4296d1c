// The ids of strings. Users keep these ids in stores, so the function can never change.
#pragma once

#include <cstdint>
#include <span>

namespace ssdtable {

// Sets `ids[i]` to the XXH64, with seed 0, of the bytes from `offsets[i]` to `offsets[i + 1]`.
void hash_strings(std::span<const uint8_t> bytes, std::span<const int64_t> offsets,
                  std::span<int64_t> ids);

}  // namespace ssdtable
