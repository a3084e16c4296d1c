// Each distinct row's gradient, summed from the output's.
#pragma once

#include "kernels/arguments.h"
#include "kernels/cpu/simd.h"

namespace ssdtable::cpu {
namespace {

SSDTABLE_PORTABLE void sum_terms(const Terms terms, int64_t dim, int64_t row, float* out) {
  const auto source = [=](int64_t k) { return terms.values + terms.sources[k]; };
  weighted_sum<Float32>(source, terms.scales, terms.offsets[row], terms.offsets[row + 1], dim, out);
}

void sum_gradients(const Terms& terms, int64_t dim, int64_t begin, int64_t end, float* out,
                   double* squares) {
  for (int64_t row = begin; row < end; ++row) {
    float* const sum = out + row * dim;
    sum_terms(terms, dim, row, sum);
    squares[row] = dot<Float32>(sum, sum, dim);
    if (squares[row] > 1e-30 && squares[row] < 1e30) continue;
    // A float's square can leave its range, and a finite gradient must have a finite norm.
    squares[row] = 0;
    for (int64_t c = 0; c < dim; ++c) squares[row] += double(sum[c]) * sum[c];
  }
}

}  // namespace
}  // namespace ssdtable::cpu
