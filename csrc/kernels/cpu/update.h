// One optimizer step on each distinct row, summing its gradient on the way if need be.
#pragma once

#include "kernels/arguments.h"
#include "kernels/cpu/gradients.h"

namespace ssdtable::cpu {
namespace {

constexpr int64_t kRowsAhead = 8;

// `g` holds the row's summed gradient, and is overwritten.
template <class T, class Rule>
SSDTABLE_PORTABLE void update_row(const TableStep step, int64_t id, int64_t dim,
                                  float* __restrict g, typename T::Bits* __restrict row,
                                  float* __restrict state) {
  if (step.scale != 1 || step.l2 != 0 || step.max_gradient != __builtin_inff()) {
    for (int64_t c = 0; c < dim; ++c) g[c] = step.gradient(g[c], T::widen(row[c]));
  }
  float shared = 0;
  if constexpr (Rule::kRowField) {
    const float mean_square = dot<Float32>(g, g, dim) / float(dim);
    shared = Rule::row(step, mean_square, state[Rule::kColumnFields * dim]);
  }
  state[state_floats<Rule>(dim) - 1] = float_of(uint32_t(step.number));
  const uint32_t noise = step.row_noise(id);
#pragma GCC ivdep
  for (int64_t c = 0; c < dim; ++c) {
    float unused = 0;
    float& first = Rule::kColumnFields > 0 ? state[c] : unused;
    float& second = Rule::kColumnFields > 1 ? state[dim + c] : unused;
    const float change = Rule::change(step, g[c], shared, first, second);
    row[c] = T::stochastic(T::widen(row[c]) * step.shrink - change, step.noise(noise, c));
  }
}

template <class T, class Rule>
void update_rows(const Arena arena, const Terms terms, const Update table, int64_t begin,
                 int64_t end, float* scratch) {
  using Bits = typename T::Bits;
  const int64_t dim = arena.dim;
  const TableStep step = *table.step;
  if (step.scale == 0) return;
  const auto row = [=](int64_t r) { return static_cast<Bits*>(arena.rows) + table.slots[r] * dim; };
  const auto state = [=](int64_t r) { return arena.state + table.slots[r] * arena.state_floats; };
  for (int64_t r = begin; r < end; ++r) {
    if (r + kRowsAhead < end) {
      prefetch(row(r + kRowsAhead), dim * sizeof(Bits));
      prefetch(state(r + kRowsAhead), arena.state_floats * sizeof(float));
    }
    if (terms.offsets) {
      sum_terms(terms, dim, r, scratch);
    } else {
      __builtin_memcpy(scratch, terms.values + r * dim, dim * sizeof(float));
    }
    update_row<T, Rule>(step, table.ids[r], dim, scratch, row(r), state(r));
  }
}

void update(const Arena& arena, const Terms& terms, const Update& table, int64_t begin, int64_t end,
            float* scratch) {
  with_dtype(arena.dtype, [&]<class T>(T) {
    with_optimizer(table.optimizer, [&]<class Rule>(Rule) {
      update_rows<T, Rule>(arena, terms, table, begin, end, scratch);
    });
  });
}

}  // namespace
}  // namespace ssdtable::cpu
