#include "store/io/disk.h"

#include <linux/aio_abi.h>
#include <pthread.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <fstream>
#include <memory>
#include <mutex>
#include <numeric>
#include <system_error>
#include <vector>

#include "common/errors.h"
#include "store/io/fork_gate.h"

namespace ssdtable {
namespace {

constexpr size_t kDepth = 128;
constexpr size_t kQueueBytes = 2 << 20;  // large blocks get a shallower queue
// Reads are submitted and collected in groups, since each wake-up costs as much as several reads.
constexpr size_t kGroup = 32;
constexpr size_t kPageBytes = 4096;

thread_local uint64_t reads_made = 0;

// An AIO context on loan. None is ever destroyed, since that takes the kernel milliseconds.
class Context {
 public:
  // It is false, and errno is set, if the system has none to give now. A later one asks again.
  Context() {
    Idle& idle = Idle::shared();
    std::unique_lock lock(idle.mutex);
    if (idle.contexts.empty()) {
      lock.unlock();
      syscall(SYS_io_setup, kDepth, &id_);
    } else {
      id_ = idle.contexts.back();
      idle.contexts.pop_back();
    }
  }

  ~Context() {
    if (id_ == 0) return;
    const std::lock_guard lock(Idle::shared().mutex);
    Idle::shared().contexts.push_back(id_);
  }

  Context(const Context&) = delete;
  explicit operator bool() const { return id_ != 0; }
  aio_context_t id() const { return id_; }

 private:
  struct Idle {
    static Idle& shared() {
      static Idle* idle = [] {
        pthread_atfork(nullptr, nullptr, [] { idle = new Idle; });  // a child inherits none
        return new Idle;
      }();
      return *idle;
    }

    std::mutex mutex;
    std::vector<aio_context_t> contexts;
  };

  aio_context_t id_ = 0;
};

// Equal buffers, each of which starts a page.
class Slots {
 public:
  Slots(size_t count, size_t slot_bytes)
      : stride_((slot_bytes + kPageBytes - 1) / kPageBytes * kPageBytes),
        memory_(std::make_unique_for_overwrite<uint8_t[]>(count * stride_ + kPageBytes)) {}

  uint8_t* operator[](size_t slot) const {
    const size_t padding = -reinterpret_cast<uintptr_t>(memory_.get()) % kPageBytes;
    return memory_.get() + padding + slot * stride_;
  }

 private:
  size_t stride_;
  std::unique_ptr<uint8_t[]> memory_;
};

}  // namespace

// One batch on its way through a context. It has a pass exactly while reads are in flight. The
// kernel holds the file of a submitted read, so a descriptor is leased only until then.
class Disk::Queue {
 public:
  Queue(Disk& disk, const Context& context, std::span<const Read> reads, size_t slot_bytes)
      : disk_(disk),
        context_(context.id()),
        reads_(reads),
        depth_(std::clamp<size_t>(kQueueBytes / slot_bytes, 1, std::min(kDepth, reads.size()))),
        slots_(depth_, slot_bytes),
        free_(depth_) {
    std::iota(free_.rbegin(), free_.rend(), 0);
  }

  // An exception must not free buffers that the kernel is still filling.
  ~Queue() {
    while (in_flight() > 0) collect([](size_t, std::span<const uint8_t>) {});
  }

  // Returns the reads that were refused, failed or fell short, for which `done` was not called.
  std::vector<size_t> run(const Done& done) {
    while (next_ < reads_.size() || in_flight() > 0) {
      while (submit()) continue;
      if (in_flight() > 0) collect(done);
    }
    return std::move(failed_);
  }

 private:
  size_t in_flight() const { return depth_ - free_.size(); }

  // Returns whether it dealt with any read.
  bool submit() {
    const size_t first = next_, room = std::min(kGroup, free_.size());
    std::array<iocb, kGroup> requests;
    std::array<iocb*, kGroup> pointers;
    std::vector<Descriptors::Lease> leases;
    size_t count = 0;
    for (const std::string* leased = nullptr; count < room && next_ < reads_.size(); ++next_) {
      const Read read = disk_.aligned(reads_[next_]);
      if (read.path != leased) {
        const bool wait = count == 0 && in_flight() == 0;
        Descriptors::Lease lease = disk_.descriptors_.lease(*read.path, wait);
        if (!lease && !wait && errno == EAGAIN) break;
        if (!lease) {
          failed_.push_back(next_);
          continue;
        }
        leases.push_back(std::move(lease));
        leased = read.path;
      }
      const size_t slot = free_[free_.size() - 1 - count];
      read_in_slot_[slot] = next_;
      iocb& request = requests[count] = {};
      request.aio_data = slot;
      request.aio_lio_opcode = IOCB_CMD_PREAD;
      request.aio_fildes = leases.back().descriptor();
      request.aio_buf = reinterpret_cast<uintptr_t>(slots_[slot]);
      request.aio_nbytes = read.size;
      request.aio_offset = read.offset;
      pointers[count++] = &request;
    }
    if (count == 0) return next_ > first;

    if (!pass_) pass_.emplace();
    const size_t taken = std::max(0L, syscall(SYS_io_submit, context_, count, pointers.data()));
    free_.resize(free_.size() - taken);
    reads_made += taken;
    if (in_flight() == 0) pass_.reset();
    for (size_t i = taken; i < count; ++i) failed_.push_back(read_in_slot_[requests[i].aio_data]);
    return true;
  }

  void collect(const Done& done) {
    std::array<io_event, kDepth> events;
    const size_t least = std::min({in_flight(), kGroup, (depth_ + 1) / 2});
    const long count = syscall(SYS_io_getevents, context_, least, kDepth, events.data(), nullptr);
    SSDTABLE_CHECK(count >= 0 || errno == EINTR);
    const std::span finished(events.data(), std::max(0L, count));
    for (const io_event& event : finished) free_.push_back(event.data);
    if (in_flight() == 0) pass_.reset();
    for (const io_event& event : finished) {
      const size_t index = read_in_slot_[event.data];
      const Read& read = reads_[index];
      const size_t skip = read.offset - disk_.aligned(read).offset;
      if (event.res >= int64_t(skip + read.size)) {
        done(index, {slots_[event.data] + skip, read.size});
      } else {
        failed_.push_back(index);
      }
    }
  }

  Disk& disk_;
  const aio_context_t context_;
  const std::span<const Read> reads_;
  const size_t depth_;
  const Slots slots_;
  std::vector<size_t> free_;
  std::array<size_t, kDepth> read_in_slot_;
  size_t next_ = 0;
  std::vector<size_t> failed_;
  std::optional<DirectReadPass> pass_;
};

Disk::Read Disk::aligned(const Read& read) const {
  const uint64_t mask = alignment_ > 0 ? alignment_ - 1 : 0;
  const uint64_t start = read.offset & ~mask;
  return {read.path, start, ((read.offset + read.size + mask) & ~mask) - start};
}

void Disk::read(std::span<const Read> reads, const Done& done) {
  size_t slot_bytes = 1;
  for (const Read& read : reads) slot_bytes = std::max(slot_bytes, aligned(read).size);
  std::vector<size_t> rest(reads.size());
  std::iota(rest.begin(), rest.end(), 0);
  if (alignment_ > 0 && reads.size() > 1) {
    if (const Context context; context) rest = Queue(*this, context, reads, slot_bytes).run(done);
  }
  if (rest.empty()) return;
  const Slots buffer(1, slot_bytes);
  for (const size_t index : rest) {
    const Read &read = reads[index], whole = aligned(read);
    const size_t skip = read.offset - whole.offset;
    const bool complete = read_into(whole, buffer[0]) >= int64_t(skip + read.size);
    done(index, {buffer[0] + skip, complete ? read.size : 0});
  }
}

int64_t Disk::read_into(const Read& read, void* buffer) {
  uint64_t done = 0;
  int error = 0;
  if (const Descriptors::Lease lease = descriptors_.lease(*read.path, /*wait=*/true)) {
    std::optional<DirectReadPass> pass;
    if (alignment_ > 0) pass.emplace();
    ++reads_made;
    // Only the file's end gives a direct read an odd length.
    while (done < read.size && error == 0 && (alignment_ == 0 || done % alignment_ == 0)) {
      const ssize_t count = pread(lease.descriptor(), static_cast<char*>(buffer) + done,
                                  read.size - done, read.offset + done);
      if (count == 0) break;
      if (count > 0) done += count;
      if (count < 0 && errno != EINTR) error = errno;
    }
  } else {
    error = errno;
  }
  errno = error;
  return error == 0 ? int64_t(done) : -1;
}

bool Disk::has_queue() const { return alignment_ > 0 && Context(); }

uint64_t Disk::reads_by_this_thread() { return reads_made; }

size_t direct_alignment(const std::filesystem::path& path) {
  struct stat status;
  if (stat(path.c_str(), &status) != 0 && stat(path.parent_path().c_str(), &status) != 0) {
    return kSafeAlignment;
  }
  const std::string device = "/sys/dev/block/" + std::to_string(major(status.st_dev)) + ":" +
                             std::to_string(minor(status.st_dev));
  for (const char* queue : {"/queue", "/../queue"}) {  // a partition has its parent's
    size_t bytes = 0;
    std::ifstream(device + queue + "/logical_block_size") >> bytes;
    if (std::has_single_bit(bytes)) return bytes;
  }
  return kSafeAlignment;
}

std::optional<std::string> async_reads_problem() {
  if (Context()) return std::nullopt;
  if (errno == EAGAIN) return "the system's limit is used up; raise the sysctl fs.aio-max-nr";
  return "io_setup failed (" + std::generic_category().message(errno) +
         "); the kernel must have Linux AIO, and the sandbox must allow it";
}

}  // namespace ssdtable
