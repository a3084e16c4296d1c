// A row's first value, as a pure function of the table's stream and the id.
//
// This is init version 1 of docs/format.md. Stores rely on it for every row that was never
// written, so no bit of it may change: tests pin it with golden vectors.
#pragma once

#include <cstdint>
#include <optional>

#include "common/hash.h"

namespace ssdtable {

enum class Distribution { kConstant, kUniform, kNormal };

struct Initializer {
  Distribution distribution;
  float first;   // the constant, the low end or the mean
  float second;  // the high end or the standard deviation
  Stream stream;
  std::optional<int64_t> zero_id;  // a padding row

  void fill(int64_t id, int64_t dim, float* row) const;
};

}  // namespace ssdtable
