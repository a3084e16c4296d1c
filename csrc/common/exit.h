#pragma once

#include <unistd.h>

#include <cstdio>
#include <cstdlib>

namespace ssdtable {

// Makes exit() skip the handlers registered so far. In a forked child, RocksDB's static
// destructors wait for ever on threads that are not there.
inline void skip_exit_handlers() {
  const auto leave = [](int status, void*) {
    std::fflush(nullptr);
    _exit(status);
  };
  on_exit(leave, nullptr);
}

}  // namespace ssdtable
