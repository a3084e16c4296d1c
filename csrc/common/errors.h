// Failures that reach Python, each as the class of the same name in ssdtable.errors.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <stdexcept>

namespace ssdtable {

class Error : public std::runtime_error {
 public:
  Error(const char* class_name, const std::string& message)
      : std::runtime_error(message), python_class(class_name) {}
  const char* python_class;
};

inline constexpr const char* kInvalidValue = "InvalidValueError";
inline constexpr const char* kIdOutOfRange = "IdOutOfRangeError";
inline constexpr const char* kStorage = "StorageError";
inline constexpr const char* kCorruption = "CorruptionError";
inline constexpr const char* kInitFile = "InitFileError";
inline constexpr const char* kState = "StateError";

template <class... Parts>
[[noreturn]] void fail(const char* python_class, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(python_class, message.str());
}

}  // namespace ssdtable

// For invariants that no input can break. Going on could write a wrong row.
#define SSDTABLE_CHECK(condition)                                                      \
  do {                                                                                 \
    if (!(condition)) {                                                                \
      std::fprintf(stderr, "ssdtable bug at %s:%d: %s is false\n", __FILE__, __LINE__, \
                   #condition);                                                        \
      std::abort();                                                                    \
    }                                                                                  \
  } while (false)
