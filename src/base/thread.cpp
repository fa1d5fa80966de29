#include "base/thread.h"

#include <pthread.h>

#include <csignal>
#include <initializer_list>

namespace roundel {

std::thread start_thread(const char* name, std::function<void()> body) {
  return std::thread([name, body = std::move(body)] {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_BLOCK, &blocked, nullptr);
    pthread_setname_np(pthread_self(), name);
    body();
  });
}

}  // namespace roundel
