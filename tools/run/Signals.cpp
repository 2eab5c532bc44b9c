#include "tools/run/Signals.h"

#include <atomic>
#include <csignal>
#include <cstring>
#include <thread>
#include <unistd.h>

using namespace shiplap;

/// Docker, the least patient of the usual supervisors, kills after ten.
static constexpr std::chrono::seconds kGrace(5);

static sigset_t watched;
static std::atomic<int> received;
/// Never freed, since the watching thread outlives `main`.
static std::atomic<std::function<void()> *> deferred;

static void unblock() { pthread_sigmask(SIG_UNBLOCK, &watched, nullptr); }

static void watch() {
  int number = 0;
  sigwait(&watched, &number);
  received = number;
  if (std::function<void()> *lastWords = deferred) {
    std::this_thread::sleep_for(kGrace);
    // Launchers often send a signal twice. Only one from now on cuts the
    // saving short, which a pipe with no reader could block for ever.
    for (timespec now{}; sigtimedwait(&watched, nullptr, &now) > 0;)
      continue;
    unblock();
    (*lastWords)();
  }
  run::exitIfSignalled();
}

void run::watchSignals() {
  // A closed standard output or `ulimit -f` then only makes a write fail.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  sigemptyset(&watched);
  for (int number :
       {SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU}) {
    struct sigaction action;
    sigaction(number, nullptr, &action);
    if (action.sa_handler != SIG_IGN) // as under nohup
      sigaddset(&watched, number);
  }
  pthread_sigmask(SIG_BLOCK, &watched, nullptr);
  std::thread(watch).detach();
}

void run::deferSignals(std::function<void()> lastWords) {
  deferred = new std::function(std::move(lastWords));
}

std::string run::describeSignal() {
  return received ? "stopped by SIG" + std::string(sigabbrev_np(received)) : "";
}

void run::exitIfSignalled() {
  if (!received)
    return;
  unblock();
  raise(received);
  _exit(128 + received); // A container's first process ignores its own signal.
}
