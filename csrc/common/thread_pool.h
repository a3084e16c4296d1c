// Threads for loops whose tasks are independent.
//
// The caller works too, and threads are started or woken one at a time, each by the last, while
// tasks remain. So a short loop costs one wake-up at most, whatever the thread limit.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace ssdtable {

class ThreadPool {
 public:
  // A thread that runs out of tasks stays awake for `patience`, in case its wait is short.
  explicit ThreadPool(std::chrono::microseconds patience = {}) : patience_(patience) {}
  ~ThreadPool();

  // Runs task(0) to task(tasks - 1) on at most `threads` threads, and rethrows the first exception.
  // Thread-safe: loops that run at the same time share the pool's threads in turn.
  void run(int64_t tasks, int threads, const std::function<void(int64_t)>& task);

  // The pool for computation. A forked child gets its own.
  static ThreadPool& compute();

 private:
  struct Loop;
  void work();
  void run_one(Loop& loop, std::unique_lock<std::mutex>& lock);
  void recruit(const Loop& loop);
  void linger(std::unique_lock<std::mutex>& lock, const std::function<bool()>& enough);

  const std::chrono::microseconds patience_;
  std::atomic<uint32_t> loops_begun_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Loop*> loops_;  // those with tasks left to start
  std::vector<std::thread> threads_;
  int idle_ = 0;
  bool stopping_ = false;
};

// Calls body(begin, end) over [0, size) in pieces of `grain`.
template <class Body>
void parallel_for(int64_t size, int64_t grain, int threads, const Body& body) {
  if (size <= grain || threads <= 1) return body(0, size);
  ThreadPool::compute().run((size + grain - 1) / grain, threads, [&](int64_t piece) {
    body(piece * grain, std::min(size, (piece + 1) * grain));
  });
}

}  // namespace ssdtable
