// Vector building blocks, at the width of the instruction set being compiled.
#pragma once

#ifdef __F16C__
#include <immintrin.h>
#endif

#include <cstdint>
#include <type_traits>

#include "common/dtype.h"

namespace ssdtable::cpu {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));
using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));

template <class Vector>
SSDTABLE_PORTABLE Vector load_bits(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

SSDTABLE_PORTABLE Floats load(Float32, const float* from) { return load_bits<Floats>(from); }

SSDTABLE_PORTABLE Floats load(Bfloat16, const uint16_t* from) {
  return Floats(__builtin_convertvector(load_bits<Halves>(from), Words) << 16);
}

SSDTABLE_PORTABLE Floats load(Float16, const uint16_t* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xFFFF, load_bits<__m256i>(from));
#elif defined(__F16C__)
  return _mm256_cvtph_ps(load_bits<__m128i>(from));
#else
  Floats wide;
  for (int i = 0; i < kLanes; ++i) wide[i] = Float16::widen(from[i]);
  return wide;
#endif
}

constexpr int64_t kLineBytes = 64;

SSDTABLE_PORTABLE void prefetch(const void* from, int64_t bytes) {
  constexpr int64_t kMost = 1024;  // past that, the hardware has seen the pattern
  const char* const first = static_cast<const char*>(from);
  const int64_t last = (bytes < kMost ? bytes : kMost) - 1;
  for (int64_t at = 0; at < last; at += kLineBytes) __builtin_prefetch(first + at);
  __builtin_prefetch(first + last);  // a row need not start where a line does
}

// kVectors vectors of a weighted sum, from `column` on, held in registers.
template <class T, int kVectors, class Source>
SSDTABLE_PORTABLE void sum_columns(Source source, const float* scales, int64_t begin, int64_t end,
                                   int64_t column, float* out) {
  Floats sums[kVectors] = {};
  for (int64_t k = begin; k < end; ++k) {
    const typename T::Bits* from = source(k) + column;
    if (scales) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) sums[v] += load(T{}, from + v * kLanes) * scales[k];
    } else {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) sums[v] += load(T{}, from + v * kLanes);
    }
  }
#pragma GCC unroll 8
  for (int v = 0; v < kVectors; ++v) {
    const Floats sum = sums[v];
    __builtin_memcpy(out + column + v * kLanes, &sum, sizeof sum);
  }
}

// out = the sum of scales[k] * source(k) for k from `begin` to `end`, added in that order.
template <class T, class Source>
SSDTABLE_PORTABLE void weighted_sum(Source source, const float* scales, int64_t begin, int64_t end,
                                    int64_t dim, float* out) {
  int64_t c = 0;
  for (; c + 8 * kLanes <= dim; c += 8 * kLanes) {
    sum_columns<T, 8>(source, scales, begin, end, c, out);
  }
  for (; c + 2 * kLanes <= dim; c += 2 * kLanes) {
    sum_columns<T, 2>(source, scales, begin, end, c, out);
  }
  for (; c + kLanes <= dim; c += kLanes) sum_columns<T, 1>(source, scales, begin, end, c, out);
  for (; c < dim; ++c) {
    float sum = 0;
    for (int64_t k = begin; k < end; ++k) sum += T::widen(source(k)[c]) * (scales ? scales[k] : 1);
    out[c] = sum;
  }
}

// Keeps 16 partial sums whatever the vector width, so that all widths round alike.
template <class T>
SSDTABLE_PORTABLE float dot(const typename T::Bits* a, const float* b, int64_t dim) {
  using Four = float __attribute__((vector_size(16)));
  Floats sums[16 / kLanes] = {};
  int64_t c = 0;
  for (; c + 16 <= dim; c += 16) {
#pragma GCC unroll 4
    for (int v = 0; v < 16 / kLanes; ++v) {
      sums[v] += load(T{}, a + c + v * kLanes) * load(Float32{}, b + c + v * kLanes);
    }
  }
  Four parts[4];
  __builtin_memcpy(parts, sums, sizeof parts);
  const Four four = (parts[0] + parts[2]) + (parts[1] + parts[3]);
  float sum = (four[0] + four[2]) + (four[1] + four[3]);
  for (; c < dim; ++c) sum += T::widen(a[c]) * b[c];
  return sum;
}

}  // namespace
}  // namespace ssdtable::cpu
