#include "common/thread_pool.h"

#include <pthread.h>

#include <exception>
#include <system_error>

namespace ssdtable {

// A lookup is several loops in a row, each of which may take little longer than waking a thread.
constexpr std::chrono::microseconds kComputePatience{100};

// Lives on the caller's stack. Its fields change only under the pool's mutex.
struct ThreadPool::Loop {
  const std::function<void(int64_t)>& task;
  int64_t tasks;
  int threads;
  int64_t started = 0;
  std::atomic<int> running = 0;
  std::exception_ptr error{};
  std::condition_variable finished{};
};

ThreadPool::~ThreadPool() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

ThreadPool& ThreadPool::compute() {
  // Never destroyed: at exit, another thread may still be inside a loop.
  static ThreadPool* pool = [] {
    pthread_atfork(nullptr, nullptr, [] { pool = new ThreadPool(kComputePatience); });
    return new ThreadPool(kComputePatience);
  }();
  return *pool;
}

void ThreadPool::run(int64_t tasks, int threads, const std::function<void(int64_t)>& task) {
  if (tasks == 0) return;
  Loop loop{task, tasks, threads};
  std::unique_lock lock(mutex_);
  loops_.push_back(&loop);
  ++loops_begun_;
  while (loop.started < loop.tasks) run_one(loop, lock);
  const auto finished = [&] { return loop.running == 0; };
  linger(lock, finished);
  loop.finished.wait(lock, finished);
  if (loop.error) std::rethrow_exception(loop.error);
}

void ThreadPool::work() {
  std::unique_lock lock(mutex_);
  for (bool has_lingered = false; !stopping_;) {
    const auto open = std::ranges::find_if(loops_, [](Loop* l) { return l->running < l->threads; });
    if (open != loops_.end()) {
      Loop& loop = **open;
      std::rotate(open, open + 1, loops_.end());
      run_one(loop, lock);
      has_lingered = false;
    } else if (!has_lingered) {
      linger(lock, [this, seen = loops_begun_.load()] { return loops_begun_ != seen; });
      has_lingered = true;
    } else {
      ++idle_;
      wake_.wait(lock);
      --idle_;
    }
  }
}

void ThreadPool::linger(std::unique_lock<std::mutex>& lock, const std::function<bool()>& enough) {
  if (patience_ == patience_.zero() || enough()) return;
  const auto until = std::chrono::steady_clock::now() + patience_;
  lock.unlock();
  while (!enough() && std::chrono::steady_clock::now() < until) std::this_thread::yield();
  lock.lock();
}

void ThreadPool::run_one(Loop& loop, std::unique_lock<std::mutex>& lock) {
  const int64_t index = loop.started++;
  ++loop.running;
  if (loop.started == loop.tasks) {
    std::erase(loops_, &loop);
  } else if (loop.running < loop.threads) {
    recruit(loop);
  }
  if (!loop.error) {
    std::exception_ptr error;
    lock.unlock();
    try {
      loop.task(index);
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    if (error && !loop.error) loop.error = std::move(error);
  }
  if (--loop.running == 0) loop.finished.notify_one();
}

void ThreadPool::recruit(const Loop& loop) {
  if (idle_ > 0) return wake_.notify_one();
  if (std::ssize(threads_) >= loop.threads - 1) return;
  try {
    threads_.emplace_back([this] { work(); });
  } catch (const std::system_error&) {
    // At the process's thread limit, the loop runs on the threads that it has.
  }
}

}  // namespace ssdtable
