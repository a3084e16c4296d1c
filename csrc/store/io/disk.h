// All reads of one engine's SSTs, ours and RocksDB's alike, or of the files that tables start from.
//
// A batch of direct reads keeps a deep queue through Linux AIO, from the caller's own thread.
// Containers often forbid io_uring, and it is no cheaper here. All calls are thread-safe, and no
// lock is held while the disk works.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "store/io/descriptors.h"

namespace ssdtable {

class Disk {
 public:
  struct Read {
    const std::string* path;
    uint64_t offset;
    uint64_t size;
  };
  // Takes a read's place in its batch, and its bytes, which are valid only during the call.
  using Done = std::function<void(size_t, std::span<const uint8_t>)>;

  // Reads are direct, with this alignment of offsets, sizes and buffers, unless it is zero.
  Disk(size_t alignment, int most_descriptors)
      : alignment_(alignment), descriptors_(most_descriptors, alignment > 0) {}

  // Calls `done` once for each read, in any order, with no bytes if the read failed or fell short.
  // Reads need no alignment. `done` must not read, nor wait for a thread that does.
  void read(std::span<const Read> reads, const Done& done);

  // Reads with the caller's own alignment. Returns the count of bytes, which is short only at the
  // file's end, or else -1 with errno set.
  int64_t read_into(const Read& read, void* buffer);

  // Whether a batch would now be read together. If not, only more threads make it faster.
  bool has_queue() const;

  size_t alignment() const { return alignment_; }
  void forget(const std::string& path) { descriptors_.forget(path); }
  void forget_all() { descriptors_.forget_all(); }

  // How many reads the calling thread has made, through any Disk.
  static uint64_t reads_by_this_thread();

 private:
  class Queue;
  Read aligned(const Read& read) const;

  const size_t alignment_;
  Descriptors descriptors_;
};

inline constexpr size_t kSafeAlignment = 4096;

// The logical block size of the device that holds `path`, or will hold it.
size_t direct_alignment(const std::filesystem::path& path);

// Says why reads cannot be asynchronous at this moment, or nothing if they can.
std::optional<std::string> async_reads_problem();

}  // namespace ssdtable
