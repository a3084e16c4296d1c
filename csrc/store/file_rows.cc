#include "store/file_rows.h"

#include <sys/stat.h>

#include <algorithm>
#include <cstring>
#include <system_error>

#include "common/errors.h"
#include "common/quantized.h"
#include "store/codec.h"
#include "store/io/sharing.h"

namespace ssdtable {
namespace {

// Rows that lie this close share a read, since the disk would fetch the bytes between them anyway.
constexpr uint64_t kMostGapBytes = 4096;
// The longest read decides how deep the queue is, so only a run of consecutive rows gets long ones.
constexpr uint64_t kMostScatteredBytes = 12 << 10;
constexpr uint64_t kMostConsecutiveBytes = 252 << 10;
constexpr size_t kNone = SIZE_MAX;

bool all_finite(const float* values, int64_t count) {
  uint32_t spoiled = 0;
  for (int64_t c = 0; c < count; ++c) spoiled |= !is_finite(values[c]);
  return spoiled == 0;
}

}  // namespace

FileReader::FileReader(size_t alignment, int most_descriptors, int most_threads, int most_queues)
    : disk_(alignment, most_descriptors),
      most_threads_(most_threads),
      most_queues_(queues_for(std::min(most_threads, most_queues))) {}

void FileReader::read(std::span<const Disk::Read> reads, const Disk::Done& done) {
  const int64_t count = std::ssize(reads);
  const bool queued = disk_.has_queue();
  const int threads = queued ? most_queues_ : most_threads_;
  const int64_t each = queued ? keys_per_queue(count, threads) : keys_per_thread(count, threads);
  threads_.run((count + each - 1) / each, threads, [&](int64_t piece) {
    const int64_t start = piece * each;
    disk_.read(reads.subspan(start, std::min(each, count - start)),
               [&](size_t index, std::span<const uint8_t> bytes) { done(start + index, bytes); });
  });
  reads_ += count;
}

struct FileRows::Wanted {
  int64_t row;
  int64_t place;
  uint64_t skip;  // bytes from the start of its read
};

struct FileRows::Plan {
  std::vector<Wanted> wanted;  // in row order
  std::vector<Disk::Read> reads;
  std::vector<size_t> files;   // of each read
  std::vector<size_t> starts;  // each read's first place in `wanted`, and then the end
};

// A descriptor from before may be of a file that has since been replaced.
FileRows::FileRows(FileReader& reader, std::vector<RowFile> files, std::vector<RowSpan> spans,
                   Dtype dtype, int64_t dim)
    : reader_(reader),
      files_(std::move(files)),
      spans_(std::move(spans)),
      dtype_(dtype),
      dim_(dim) {
  SSDTABLE_CHECK(!spans_.empty());
  for (const RowSpan& span : spans_) {
    SSDTABLE_CHECK(span.file < files_.size());
    ends_.push_back((ends_.empty() ? 0 : ends_.back()) + span.rows);
  }
  for (const RowFile& file : files_) reader_.forget(file.path.native());
}

FileRows::~FileRows() {
  for (const RowFile& file : files_) reader_.forget(file.path.native());
}

FileRows::Plan FileRows::plan(const RowWindow& window, const int64_t* ids,
                              std::span<const int64_t> places) const {
  Plan plan;
  for (const int64_t place : places) {
    if (ids[place] >= 0 && ids[place] < ends_.back() - window.row_offset) {
      plan.wanted.push_back({ids[place] + window.row_offset, place, 0});
    }
  }
  if (plan.wanted.empty()) return plan;
  std::ranges::sort(plan.wanted, {}, &Wanted::row);
  const int64_t reach = plan.wanted.back().row - plan.wanted.front().row;
  const uint64_t most =
      reach < 2 * std::ssize(plan.wanted) ? kMostConsecutiveBytes : kMostScatteredBytes;
  const uint64_t size = row_bytes(dtype_, window.dim);
  size_t span = 0, span_of_read = kNone;
  for (size_t i = 0; i < plan.wanted.size(); ++i) {
    Wanted& wanted = plan.wanted[i];
    while (wanted.row >= ends_[span]) ++span;
    const auto& [file, start, rows] = spans_[span];
    const uint64_t offset = start + (wanted.row - ends_[span] + rows) * row_bytes(dtype_, dim_) +
                            row_bytes(dtype_, window.column_offset);
    const Disk::Read* last = span == span_of_read ? &plan.reads.back() : nullptr;
    if (!last || offset > last->offset + last->size + kMostGapBytes ||
        offset + size > last->offset + std::max(most, size)) {
      plan.reads.push_back({&files_[file].path.native(), offset, 0});
      plan.files.push_back(file);
      plan.starts.push_back(i);
      span_of_read = span;
    }
    wanted.skip = offset - plan.reads.back().offset;
    plan.reads.back().size = wanted.skip + size;
  }
  plan.starts.push_back(plan.wanted.size());
  return plan;
}

// Returns whether the row is finite.
bool FileRows::convert(const RowWindow& window, const uint8_t* from, uint8_t* to) const {
  thread_local std::vector<float> values;
  values.resize(window.dim);
  if (window.dtype == dtype_ && window.trained == dtype_) {
    std::memcpy(to, from, row_bytes(dtype_, window.dim));
  } else {
    widen(dtype_, from, window.dim, values.data());
    narrow_through(window.trained, window.dtype, values.data(), window.dim, to);
  }
  widen(window.dtype, to, window.dim, values.data());
  return all_finite(values.data(), window.dim);
}

void FileRows::check_unchanged(const RowWindow& window, size_t index) const {
  const RowFile& file = files_[index];
  struct stat now;
  std::string problem;
  if (stat(file.path.c_str(), &now) != 0) {
    problem = errno == ENOENT
                  ? "has gone missing"
                  : "became unreadable (" + std::generic_category().message(errno) + ")";
  } else if (now.st_size != file.size) {
    problem = "went from " + std::to_string(file.size) + " bytes to " + std::to_string(now.st_size);
  } else if (now.st_ino != file.inode) {
    problem = "was replaced";
  } else if (now.st_mtim.tv_sec * 1'000'000'000 + now.st_mtim.tv_nsec != file.modified_ns) {
    problem = "was written to";
  } else {
    return;
  }
  // A descriptor of the wrong file must not serve once the right one is back.
  for (const RowFile& each : files_) reader_.forget(each.path.native());
  fail(kInitFile, "table \"", window.table, "\" starts from ", file.path.native(), ", which ",
       problem, " while the store was open; put the original back, and open the store again");
}

int64_t FileRows::read(const RowWindow& window, const int64_t* ids, std::span<const int64_t> places,
                       Bytes out) const {
  SSDTABLE_CHECK(window.column_offset + window.dim <= dim_);
  SSDTABLE_CHECK(out.columns == row_bytes(window.dtype, window.dim));
  const Plan planned = plan(window, ids, places);
  if (planned.reads.empty()) return 0;
  std::atomic<size_t> failed = kNone, spoiled = kNone;  // places in `planned.wanted`
  reader_.read(planned.reads, [&](size_t index, std::span<const uint8_t> bytes) {
    for (size_t i = planned.starts[index]; i < planned.starts[index + 1]; ++i) {
      const Wanted& wanted = planned.wanted[i];
      if (bytes.empty()) {
        failed = i;
      } else if (!convert(window, bytes.data() + wanted.skip, out[wanted.place])) {
        spoiled = i;
      }
    }
  });
  std::vector<bool> checked(files_.size());
  for (const size_t file : planned.files) {
    if (!checked[file]) check_unchanged(window, file);
    checked[file] = true;
  }
  if (const size_t bad = failed != kNone ? failed : spoiled; bad != kNone) {
    const size_t index = std::ranges::upper_bound(planned.starts, bad) - planned.starts.begin() - 1;
    fail(kInitFile, "row ", ids[planned.wanted[bad].place], " of table \"", window.table, "\" in ",
         *planned.reads[index].path,
         failed != kNone ? " cannot be read; check the file's permissions and its disk"
                         : " holds NaN, infinity or a value too large for the table's dtype; "
                           "write() other values to that row");
  }
  return std::ssize(planned.wanted);
}

}  // namespace ssdtable
