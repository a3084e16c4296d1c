// The rows of a matrix that lies in other people's files, such as a model's checkpoint.
//
// Such rows have no checksums. So a read counts only if, once it has ended, each file that it used
// still has the inode, size and time of change that it had when its contents were checked.
// All calls are thread-safe.
#pragma once

#include <atomic>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "common/dtype.h"
#include "common/matrix.h"
#include "common/thread_pool.h"
#include "store/io/disk.h"

namespace ssdtable {

// The descriptors and threads that a store's files of one alignment share.
class FileReader {
 public:
  FileReader(size_t alignment, int most_descriptors, int most_threads, int most_queues);

  // As Disk::read, but `done` is called from several threads at once.
  void read(std::span<const Disk::Read> reads, const Disk::Done& done);

  void forget(const std::string& path) { disk_.forget(path); }
  uint64_t reads() const { return reads_; }

 private:
  Disk disk_;
  const int most_threads_;
  const int most_queues_;
  ThreadPool threads_;
  std::atomic<uint64_t> reads_ = 0;
};

struct RowFile {
  std::filesystem::path path;
  uint64_t inode;
  int64_t size;
  int64_t modified_ns;
};

// Consecutive rows of the matrix.
struct RowSpan {
  size_t file;
  int64_t offset;  // in bytes
  int64_t rows;
};

// The block of the matrix that a table starts from, and the form that its rows take.
struct RowWindow {
  std::string table;
  int64_t row_offset;
  int64_t column_offset;
  int64_t dim;
  Dtype dtype;
  Dtype trained;  // a row is rounded to this first
};

class FileRows {
 public:
  // The spans are in row order. `reader` must outlive this object.
  FileRows(FileReader& reader, std::vector<RowFile> files, std::vector<RowSpan> spans, Dtype dtype,
           int64_t dim);
  ~FileRows();
  FileRows(const FileRows&) = delete;

  // For each of `places` whose id the matrix has, sets out[place] to the row of ids[place], and
  // returns how many those were. A row that is not finite in the window's dtype is an error.
  int64_t read(const RowWindow& window, const int64_t* ids, std::span<const int64_t> places,
               Bytes out) const;

 private:
  struct Wanted;
  struct Plan;
  Plan plan(const RowWindow& window, const int64_t* ids, std::span<const int64_t> places) const;
  bool convert(const RowWindow& window, const uint8_t* from, uint8_t* to) const;
  void check_unchanged(const RowWindow& window, size_t file) const;

  FileReader& reader_;
  const std::vector<RowFile> files_;
  const std::vector<RowSpan> spans_;
  const Dtype dtype_;
  const int64_t dim_;
  std::vector<int64_t> ends_;  // the row after each span's last
};

}  // namespace ssdtable
