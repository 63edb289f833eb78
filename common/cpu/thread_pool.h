// Threads that stay between calls, since a decoding step's kernels are shorter than a thread's
// start.
#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace pk::cpu {

class ThreadPool {
 public:
  // A forked child has none of the threads, so it gets a new pool. None is ever destroyed.
  static ThreadPool& of_process() {
    static std::atomic<ThreadPool*> current{nullptr};
    ThreadPool* pool = current;
    if (pool && pool->process_ == getpid()) return *pool;
    ThreadPool* const fresh = new ThreadPool;
    if (current.compare_exchange_strong(pool, fresh)) return *fresh;
    delete fresh;
    return *pool;
  }

  // Calls work(0), and work(worker) on up to workers - 1 other threads. Those that come late, or
  // are serving another caller, are not waited for: work(0) must be able to do everything.
  void run(int workers, const std::function<void(int)>& work) {
    const std::unique_lock turn(caller_, std::try_to_lock);
    if (turn) offer(workers - 1, work);
    work(0);
    if (!turn) return;
    std::unique_lock lock(state_);
    seats_ = 0;
    wait(lock, finished_, [&] { return working_ == 0; });
  }

 private:
  void offer(int helpers, const std::function<void(int)>& work) {
    for (; threads_ < helpers; ++threads_) std::thread(&ThreadPool::serve, this).detach();
    const std::lock_guard lock(state_);
    work_ = &work, seats_ = helpers;
    offered_.notify_all();
  }

  void serve() {
    for (std::unique_lock lock(state_);;) {
      wait(lock, offered_, [&] { return seats_ > 0; });
      const int worker = seats_--;
      ++working_;
      lock.unlock();
      (*work_)(worker);
      lock.lock();
      if (--working_ == 0) finished_.notify_one();
    }
  }

  // Spins first, as the next call often comes sooner than a sleeping thread could wake.
  template <typename Holds>
  static void wait(std::unique_lock<std::mutex>& lock, std::condition_variable& change,
                   const Holds& holds) {
    using Clock = std::chrono::steady_clock;
    const auto end = Clock::now() + std::chrono::microseconds(200);
    lock.unlock();
    while (!holds() && Clock::now() < end) std::this_thread::yield();
    lock.lock();
    change.wait(lock, holds);
  }

  const pid_t process_ = getpid();
  std::mutex caller_, state_;
  std::condition_variable offered_, finished_;
  const std::function<void(int)>* work_ = nullptr;
  std::atomic<int> seats_{0}, working_{0};  // Changed under state_.
  int threads_ = 0;                         // Under caller_.
};

}  // namespace pk::cpu
