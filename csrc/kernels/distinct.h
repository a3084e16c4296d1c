// Numbers a table's distinct ids in order of first appearance.
#pragma once

#include <cstdint>
#include <span>

namespace ssdtable {

// Writes the distinct ids to `distinct`, and each id's number among them to `numbers`; both have
// room for every id. Returns how many are distinct. The result does not depend on `threads`.
int32_t number_distinct(std::span<const int64_t> ids, int64_t* distinct, int32_t* numbers,
                        int threads);

}  // namespace ssdtable
