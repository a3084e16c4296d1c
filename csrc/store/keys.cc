#include "store/keys.h"

#include <algorithm>
#include <utility>

#include "common/hash.h"
#include "common/index_set.h"

namespace ssdtable {

Buffer<int64_t> key_order(ConstBytes keys) {
  std::vector<std::pair<Key, int64_t>> sorted;
  sorted.reserve(keys.rows);
  for (int64_t i = 0; i < keys.rows; ++i) sorted.emplace_back(Key::decode(keys[i]), i);
  if (!std::ranges::is_sorted(sorted)) std::ranges::sort(sorted);
  Buffer<int64_t> order(keys.rows);
  for (int64_t i = 0; i < keys.rows; ++i) order[i] = sorted[i].second;
  return order;
}

void find_in_writes(ConstBytes keys, std::span<const Write> writes, Bytes values,
                    int32_t* lengths) {
  IndexSet wanted(keys.rows);
  const auto entry = [&](const uint8_t* bytes) -> int32_t& {
    const Key key = Key::decode(bytes);
    return wanted.entry(draw(key.id, key.table),
                        [&](int32_t i) { return std::memcmp(keys[i], bytes, kKeyBytes) == 0; });
  };
  for (int32_t i = 0; i < keys.rows; ++i) entry(keys[i]) = i;
  for (const Write& write : writes) {
    for (int64_t j = 0; j < write.keys.rows; ++j) {
      const int32_t i = entry(write.keys[j]);
      if (i == IndexSet::kAbsent) continue;
      std::memcpy(values[i], write.values[j], std::min(values.columns, write.values.columns));
      lengths[i] = int32_t(write.values.columns);
    }
  }
  for (int32_t i = 0; i < keys.rows; ++i) {
    const int32_t twin = entry(keys[i]);
    if (twin == i || lengths[twin] == kMissing) continue;
    std::memcpy(values[i], values[twin], values.columns);
    lengths[i] = lengths[twin];
  }
}

}  // namespace ssdtable
