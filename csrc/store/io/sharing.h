// How a large batch of reads is shared among threads.
#pragma once

#include <sched.h>

#include <algorithm>
#include <cstdint>

namespace ssdtable {

// One thread with a deep queue makes some 200,000 reads a second, so a few fill any disk.
inline constexpr int kMostQueues = 8;
// A queue runs dry at the end of each piece, and a fork may have to wait for a whole one.
inline constexpr int64_t kFewestKeysPerQueue = 256;
inline constexpr int64_t kMostKeysPerQueue = 8192;
// Where a thread waits for each read, or for each file, the disk's queue depth comes from threads.
inline constexpr int64_t kFewestKeysPerThread = 4;
inline constexpr int64_t kMostKeysPerThread = 32;

// How many of `threads` are worth a queue of their own.
inline int queues_for(int threads) {
  cpu_set_t cores;
  const bool known = sched_getaffinity(0, sizeof cores, &cores) == 0;
  return std::min({threads, known ? CPU_COUNT(&cores) : kMostQueues, kMostQueues});
}

inline int64_t keys_per_thread(int64_t keys, int threads) {
  return std::clamp(keys / threads, kFewestKeysPerThread, kMostKeysPerThread);
}

// The pieces are equal, and each queue gets as many.
inline int64_t keys_per_queue(int64_t keys, int queues) {
  const int64_t used = std::clamp<int64_t>(keys / kFewestKeysPerQueue, 1, queues);
  const int64_t pieces = used * (keys / (used * kMostKeysPerQueue) + 1);
  return keys / pieces + 1;
}

}  // namespace ssdtable
