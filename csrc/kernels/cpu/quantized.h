// Pooling straight from quantised rows. A bag's lowest values are summed apart, and added last.
#pragma once

#include "common/quantized.h"
#include "kernels/cpu/pool.h"

namespace ssdtable::cpu {
namespace {

using Integers = int32_t __attribute__((vector_size(kLanes * 4)));

template <class Q>
SSDTABLE_PORTABLE Floats load_codes(const uint8_t* row, int64_t column) {
  const uint8_t* const from = row + Q::kHeaderBytes + column * Q::kBits / 8;
  Words codes;
  if constexpr (Q::kBits == 8) {
#if defined(__AVX512F__)
    codes = Words(_mm512_maskz_cvtepu8_epi32(0xFFFF, load_bits<__m128i>(from)));
#elif defined(__AVX2__)
    codes = Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_bits<int64_t>(from))));
#else
    for (int i = 0; i < kLanes; ++i) codes[i] = from[i];
#endif
  } else {
    Words shifts;
    const uint32_t low = Q::codes(row, column), high = kLanes > 8 ? Q::codes(row, column + 8) : 0;
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) codes[i] = i < 8 ? low : high, shifts[i] = i % 8 * 4;
    codes = codes >> shifts & 15;
  }
  return __builtin_convertvector(Integers(codes), Floats);
}

template <class Q, int kVectors, class Source>
SSDTABLE_PORTABLE void sum_codes(Source row_of, const float* weights, int64_t begin, int64_t end,
                                 int64_t column, float* out) {
  Floats sums[kVectors] = {};
  float lowest = 0;
  for (int64_t k = begin; k < end; ++k) {
    const uint8_t* const row = row_of(k);
    const float weight = weights ? weights[k] : 1, scale = Q::scale(row) * weight;
    lowest += Q::lowest(row) * weight;
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) sums[v] += load_codes<Q>(row, column + v * kLanes) * scale;
  }
#pragma GCC unroll 8
  for (int v = 0; v < kVectors; ++v) {
    const Floats sum = sums[v] + lowest;
    __builtin_memcpy(out + column + v * kLanes, &sum, sizeof sum);
  }
}

template <class Q>
void pool_quantized(const Arena arena, const Bags bags, int64_t first, int64_t last, float* out) {
  const int64_t dim = arena.dim;
  for_each_bag<uint8_t>(arena, Q::row_bytes(dim), bags, first, last, [=](int64_t bag, auto row_of) {
    const int64_t begin = bags.offsets[bag], end = bags.offsets[bag + 1];
    float* const pooled = out + bags.targets[bag];
    int64_t c = 0;
    for (; c + 8 * kLanes <= dim; c += 8 * kLanes) {
      sum_codes<Q, 8>(row_of, bags.weights, begin, end, c, pooled);
    }
    for (; c + 4 * kLanes <= dim; c += 4 * kLanes) {
      sum_codes<Q, 4>(row_of, bags.weights, begin, end, c, pooled);
    }
    for (; c + kLanes <= dim; c += kLanes) {
      sum_codes<Q, 1>(row_of, bags.weights, begin, end, c, pooled);
    }
    for (; c < dim; ++c) {
      float sum = 0, lowest = 0;
      for (int64_t k = begin; k < end; ++k) {
        const float weight = bags.weights ? bags.weights[k] : 1;
        sum += float(Q::codes(row_of(k), c) & Q::kLargest) * (Q::scale(row_of(k)) * weight);
        lowest += Q::lowest(row_of(k)) * weight;
      }
      pooled[c] = sum + lowest;
    }
    divide(bags, bag, dim, pooled);
  });
}

void pool_any(const Arena& arena, const Bags& bags, int64_t begin, int64_t end, float* out) {
  if (!is_quantized(arena.dtype)) return pool(arena, bags, begin, end, out);
  with_quantized(arena.dtype, [&]<class Q>(Q) { pool_quantized<Q>(arena, bags, begin, end, out); });
}

}  // namespace
}  // namespace ssdtable::cpu
