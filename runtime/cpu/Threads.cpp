#include "runtime/cpu/Threads.h"
#include "runtime/core/Error.h"
#include "runtime/core/Library.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>
#include <memory>

using namespace shiplap::runtime;

namespace {

/// GNU's entry points, which LLVM's and Intel's OpenMP also export.
struct OpenMp {
  OpenMp() {
    std::optional<Library> global = Library::ifGlobal("GOMP_parallel");
    Library library =
        global
            ? *global
            : Library("OpenMP", {"libgomp.so.1", "libomp.so.5", "libiomp5.so"},
                      "install libgomp1, or run on one thread");
    library.resolve(parallel, "GOMP_parallel");
    library.resolve(getMaxThreads, "omp_get_max_threads");
    library.resolve(setThreads, "omp_set_num_threads");
  }

  static const OpenMp &get() {
    static const OpenMp instance;
    return instance;
  }

  /// Null if the machine has none.
  static const OpenMp *find() {
    static const OpenMp *found = []() -> const OpenMp * {
      try {
        return &get();
      } catch (const Error &) {
        return nullptr;
      }
    }();
    return found;
  }

  void (*parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
  int (*getMaxThreads)();
  void (*setThreads)(int);
};

/// Threads take ever smaller shares of what is left, so they end together even
/// if tasks differ in length or a collective borrows a core.
struct Loop {
  void work() noexcept {
    // The two counters also tell ThreadSanitizer, which cannot see into
    // OpenMP, that the team starts after the caller and ends before it.
    int64_t begin = next.load(std::memory_order_acquire);
    try {
      while (begin < count) {
        int64_t end = begin + std::max<int64_t>(1, (count - begin) / shares);
        if (next.compare_exchange_weak(begin, end, std::memory_order_relaxed)) {
          function(context, begin, end);
          begin = next.load(std::memory_order_relaxed);
        }
      }
    } catch (...) {
      if (!failed.test_and_set())
        error = std::current_exception();
    }
    finished.fetch_add(1, std::memory_order_release);
  }

  int64_t count, shares;
  cpu::RangeFunction *function;
  const void *context;
  std::exception_ptr error;
  std::atomic_flag failed;
  alignas(64) std::atomic<int64_t> next;
  std::atomic<int> finished;
};

} // namespace

int cpu::threadCount(int requested) {
  if (requested > 0)
    return requested;
  return OpenMp::find() ? OpenMp::get().getMaxThreads() : 1;
}

cpu::ThreadLimit::ThreadLimit(int threads) {
  const OpenMp *openMp = OpenMp::find();
  if (openMp && openMp->getMaxThreads() != threads) {
    previous = openMp->getMaxThreads();
    openMp->setThreads(threads);
  }
}

cpu::ThreadLimit::~ThreadLimit() {
  if (previous)
    OpenMp::find()->setThreads(previous);
}

void cpu::parallelFor(int threads, int64_t count, RangeFunction *function,
                      const void *context) {
  if (threads == 1 || count <= 1)
    return function(context, 0, count);
  const OpenMp &openMp = OpenMp::get();
  Loop loop{count, 4 * int64_t(threads), function, context};
  loop.next.store(0, std::memory_order_release);
  // Always the whole team: libgomp ends the threads that a region leaves out.
  openMp.parallel([](void *loop) { static_cast<Loop *>(loop)->work(); }, &loop,
                  threads, 0);
  (void)loop.finished.load(std::memory_order_acquire);
  if (loop.error)
    std::rethrow_exception(loop.error);
}

void *cpu::threadScratch(size_t bytes) {
  constexpr size_t kPage = 4096;
  struct Free {
    void operator()(void *memory) const { std::free(memory); }
  };
  static thread_local std::unique_ptr<void, Free> memory;
  static thread_local size_t capacity = 0;
  if (bytes > capacity) {
    capacity = 0;
    memory.reset();
    bytes = (bytes + kPage - 1) / kPage * kPage;
    memory.reset(std::aligned_alloc(kPage, bytes));
    if (!memory)
      fail(SHIPLAP_OUT_OF_MEMORY, "cannot allocate ", bytes,
           " bytes of scratch memory");
    capacity = bytes;
  }
  return memory.get();
}
