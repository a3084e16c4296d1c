#include "kernels/distinct.h"

#include <atomic>
#include <bit>
#include <numeric>
#include <utility>

#include "common/buffer.h"
#include "common/hash.h"
#include "common/thread_pool.h"

namespace ssdtable {
namespace {

constexpr int64_t kIdsPerTask = 8192;
// Sharing the work makes it up to five times as much, so it pays only with more threads and ids
// than this.
constexpr int kFewThreads = 5;
constexpr int64_t kFewIds = 4 * kIdsPerTask;

// Whether an id is new cannot be predicted, so no pass branches on it. Each cell of a hash set is
// given the first position whose id belongs there, and only the few ids that lose a cell probe.
int32_t on_one_thread(std::span<const int64_t> ids, int64_t* distinct, int32_t* numbers) {
  constexpr int32_t kEmpty = -1;
  const int32_t size = int32_t(ids.size());
  const int shift = std::countl_zero(uint64_t(size) * 2 + 1);
  std::vector<int32_t> cells(size_t(1) << (64 - shift), kEmpty);
  Buffer<uint32_t> homes(size);
  for (int32_t k = 0; k < size; ++k) homes[k] = uint32_t(mix64(ids[k]) >> shift);
  for (int32_t k = size - 1; k >= 0; --k) cells[homes[k]] = k;

  int32_t* const firsts = numbers;  // the position at which each id first appears
  for (int32_t k = 0; k < size; ++k) firsts[k] = cells[homes[k]];
  for (int32_t k = 0; k < size; ++k) {
    for (size_t at = homes[k]; ids[firsts[k]] != ids[k]; firsts[k] = cells[at]) {
      at = (at + 1) & (cells.size() - 1);
      if (cells[at] == kEmpty) cells[at] = k;
    }
  }

  int32_t count = 0;
  for (int32_t k = 0; k < size; ++k) {
    const int32_t first = std::exchange(firsts[k], count);
    numbers[k] = numbers[first];
    distinct[count] = ids[k];
    count += first == k;
  }
  return count;
}

// Threads share a hash set in which each id's cell ends up with the position of its first
// appearance, plus one. Those positions are then counted off in order.
int32_t on_threads(std::span<const int64_t> ids, int64_t* distinct, int32_t* numbers, int threads) {
  const int64_t size = std::ssize(ids);
  const int shift = std::countl_zero(uint64_t(size) * 2 - 1);
  std::vector<std::atomic<int32_t>> cells(size_t(1) << (64 - shift));
  Buffer<uint32_t> places(size);  // of each id's cell, and then of its first appearance
  const auto each = [&](auto body) {
    parallel_for(size, kIdsPerTask, threads, [&](int64_t begin, int64_t end) {
      body(begin / kIdsPerTask, int32_t(begin), int32_t(end));
    });
  };

  each([&](int64_t, int32_t begin, int32_t end) {
    for (int32_t k = begin; k < end; ++k) {
      size_t at = mix64(ids[k]) >> shift;
      for (int32_t held = cells[at].load();;) {
        if (held != 0 && ids[held - 1] != ids[k]) {
          held = cells[at = (at + 1) & (cells.size() - 1)].load();
        } else if ((held != 0 && held <= k) || cells[at].compare_exchange_weak(held, k + 1)) {
          break;
        }
      }
      places[k] = uint32_t(at);
    }
  });
  std::vector<int32_t> before((size + kIdsPerTask - 1) / kIdsPerTask + 1);
  each([&](int64_t task, int32_t begin, int32_t end) {
    int32_t count = 0;
    for (int32_t k = begin; k < end; ++k) count += int32_t(places[k] = cells[places[k]] - 1) == k;
    before[task + 1] = count;
  });
  std::partial_sum(before.begin(), before.end(), before.begin());
  each([&](int64_t task, int32_t begin, int32_t end) {
    for (int32_t k = begin, next = before[task]; k < end; ++k) {
      if (int32_t(places[k]) == k) distinct[numbers[k] = next++] = ids[k];
    }
  });
  each([&](int64_t, int32_t begin, int32_t end) {
    for (int32_t k = begin; k < end; ++k) {
      if (int32_t(places[k]) != k) numbers[k] = numbers[places[k]];
    }
  });
  return before.back();
}

}  // namespace

int32_t number_distinct(std::span<const int64_t> ids, int64_t* distinct, int32_t* numbers,
                        int threads) {
  return threads > kFewThreads && std::ssize(ids) > kFewIds
             ? on_threads(ids, distinct, numbers, threads)
             : on_one_thread(ids, distinct, numbers);
}

}  // namespace ssdtable
