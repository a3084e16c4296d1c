// Pooling, and the gradient of its per-sample weights.
#pragma once

#include "kernels/arguments.h"
#include "kernels/cpu/simd.h"

namespace ssdtable::cpu {
namespace {

constexpr int64_t kEntriesAhead = 16;
// Rows are asked for in bursts: other work between two requests keeps their waits from overlapping.
constexpr int64_t kBurstBytes = 32 << 10;

// Calls body(bag, row_of), where row_of(k) is entry k's row, with those rows already on their way
// from memory.
template <class Bits, class Body>
SSDTABLE_PORTABLE void for_each_bag(const Arena arena, int64_t width, const Bags bags,
                                    int64_t begin, int64_t end, Body body) {
  const auto row_of = [=](int64_t k) {
    return static_cast<const Bits*>(arena.rows) + bags.slots[bags.rows[k]] * width;
  };
  const int64_t last = bags.offsets[end], row_bytes = width * sizeof(Bits);
  const int64_t burst = kBurstBytes / (row_bytes + 2 * kLineBytes);
  int64_t fetched = bags.offsets[begin];
  for (int64_t bag = begin; bag < end; ++bag) {
    if (const int64_t wanted = bags.offsets[bag + 1] + kEntriesAhead; fetched < wanted) {
      const int64_t stop = wanted + burst < last ? wanted + burst : last;
      for (; fetched < stop; ++fetched) prefetch(row_of(fetched), row_bytes);
    }
    body(bag, row_of);
  }
}

SSDTABLE_PORTABLE void divide(const Bags bags, int64_t bag, int64_t dim, float* pooled) {
  const float divisor = bags.divisors ? bags.divisors[bag] : 1;
  if (divisor == 1) return;
  for (int64_t c = 0; c < dim; ++c) pooled[c] /= divisor;
}

void pool(const Arena& arena, const Bags& bags, int64_t begin, int64_t end, float* out) {
  with_dtype(arena.dtype, [=, dim = arena.dim]<class T>(T) {
    for_each_bag<typename T::Bits>(arena, dim, bags, begin, end, [=](int64_t bag, auto row_of) {
      float* const pooled = out + bags.targets[bag];
      weighted_sum<T>(row_of, bags.weights, bags.offsets[bag], bags.offsets[bag + 1], dim, pooled);
      divide(bags, bag, dim, pooled);
    });
  });
}

void weight_gradients(const Arena& arena, const Bags& bags, const float* gradient, int64_t begin,
                      int64_t end, float* out) {
  with_dtype(arena.dtype, [=, dim = arena.dim]<class T>(T) {
    for_each_bag<typename T::Bits>(arena, dim, bags, begin, end, [=](int64_t bag, auto row_of) {
      const float divisor = bags.divisors ? bags.divisors[bag] : 1;
      for (int64_t k = bags.offsets[bag]; k < bags.offsets[bag + 1]; ++k) {
        out[k] = dot<T>(row_of(k), gradient + bags.targets[bag], dim) / divisor;
      }
    });
  });
}

}  // namespace
}  // namespace ssdtable::cpu
