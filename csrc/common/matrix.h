#pragma once

#include <cstdint>

#include "common/portable.h"

namespace ssdtable {

// A borrowed, contiguous, row-major array.
template <class T>
struct Matrix {
  T* data;
  int64_t rows;
  int64_t columns;

  SSDTABLE_PORTABLE T* operator[](int64_t row) const { return data + row * columns; }
};

using Bytes = Matrix<uint8_t>;
using ConstBytes = Matrix<const uint8_t>;

}  // namespace ssdtable
