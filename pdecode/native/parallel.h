// A parallel loop on XLA's thread pool, for jobs that last tens of microseconds.
//
// Waking a pool thread takes about as long as such a job, so a helper that has finished one spins briefly for the
// next before it goes back to the pool. The caller works too, and never waits for a helper that has not arrived.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>

#include "kernels.h"
#include "simd.h"

class Team {
 public:
  static void Run(const Pool& pool, int64_t tasks, const std::function<void(int64_t)>& body) {
    const int workers = std::min<int64_t>({pool.threads, Cores(), tasks, kMaxWorkers});
    if (workers < 2 || taken_.exchange(true)) {
      for (int64_t task = 0; task < tasks; ++task) body(task);
      return;
    }
    Job job(body, tasks, workers);
    job_ = &job;
    ++serial_;
    for (int missing = workers - 1 - helpers_; missing > 0; --missing) {
      ++helpers_;
      pool.schedule(Help);
    }
    job.Work();
    job_ = nullptr;
    for (int spins = 0; working_ > 0; ++spins) {
      if (spins < kSpinsBeforeYield) Pause();
      else std::this_thread::yield();
    }
    taken_ = false;
  }

 private:
  static constexpr int kMaxWorkers = 64, kSpinsBeforeYield = 2000;
  static constexpr std::chrono::microseconds kLinger{100};

  // Each worker starts on a contiguous share, which suits the prefetcher, and then takes from the others'.
  struct Job {
    Job(const std::function<void(int64_t)>& body, int64_t tasks, int workers) : body(body), workers(workers) {
      for (int i = 0; i < workers; ++i) {
        shares[i].next.store(tasks * i / workers, std::memory_order_relaxed);
        shares[i].end = tasks * (i + 1) / workers;
      }
    }
    void Work() {
      const int own = arrived++;
      for (int i = 0; i < workers; ++i) {
        Share& share = shares[(own + i) % workers];
        for (int64_t task; (task = share.next++) < share.end;) body(task);
      }
    }
    struct alignas(64) Share {
      std::atomic<int64_t> next;
      int64_t end;
    };
    const std::function<void(int64_t)>& body;
    const int workers;
    std::atomic<int> arrived{0};
    Share shares[kMaxWorkers];
  };

  static int64_t Cores() {
    static const int64_t cores = std::max(1u, std::thread::hardware_concurrency());
    return cores;
  }

  static void Help() {
    using Clock = std::chrono::steady_clock;
    uint64_t seen = 0;
    for (auto until = Clock::now() + kLinger; Clock::now() < until; Pause()) {
      if (serial_ == seen) continue;
      seen = serial_;
      ++working_;  // announced before the job is read, so that its owner waits for us
      if (Job* job = job_) job->Work();
      --working_;
      until = Clock::now() + kLinger;
    }
    --helpers_;
  }

  static inline std::atomic<bool> taken_{false};
  static inline std::atomic<Job*> job_{nullptr};
  static inline std::atomic<uint64_t> serial_{0};
  static inline std::atomic<int> helpers_{0}, working_{0};
};
