#include "store/io/file_system.h"

#include <rocksdb/file_system.h>

#include <cstring>
#include <filesystem>
#include <system_error>
#include <vector>

namespace ssdtable {
namespace {

using rocksdb::FileOptions;
using rocksdb::IODebugContext;
using rocksdb::IOOptions;
using rocksdb::IOStatus;
using rocksdb::Slice;

class ReadFile : public rocksdb::FSRandomAccessFile {
 public:
  ReadFile(Disk& disk, std::string path) : disk_(disk), path_(std::move(path)) {}
  // A file that has been ingested leaves its path free for another.
  ~ReadFile() override { disk_.forget(path_); }

  bool use_direct_io() const override { return disk_.alignment() > 0; }
  size_t GetRequiredBufferAlignment() const override {
    return use_direct_io() ? disk_.alignment() : kSafeAlignment;
  }

  IOStatus Read(uint64_t offset, size_t size, const IOOptions&, Slice* result, char* scratch,
                IODebugContext*) const override {
    const int64_t count = disk_.read_into({&path_, offset, size}, scratch);
    if (count < 0) return IOStatus::IOError(path_, std::generic_category().message(errno));
    *result = {scratch, size_t(count)};
    return IOStatus::OK();
  }

  IOStatus MultiRead(rocksdb::FSReadRequest* requests, size_t count, const IOOptions& options,
                     IODebugContext* debug) override {
    std::vector<Disk::Read> reads;
    for (const auto& r : std::span(requests, count)) reads.push_back({&path_, r.offset, r.len});
    disk_.read(reads, [&](size_t i, std::span<const uint8_t> bytes) {
      std::ranges::copy(bytes, reinterpret_cast<uint8_t*>(requests[i].scratch));
      requests[i].result = {requests[i].scratch, bytes.size()};
    });
    // What failed or fell short is read again alone, which tells an error from the file's end.
    for (auto& r : std::span(requests, count)) {
      r.status = r.result.empty() ? Read(r.offset, r.len, options, &r.result, r.scratch, debug)
                                  : IOStatus::OK();
    }
    return IOStatus::OK();
  }

 private:
  Disk& disk_;
  const std::string path_;
};

class CountedFile : public rocksdb::FSWritableFileOwnerWrapper {
 public:
  CountedFile(std::unique_ptr<rocksdb::FSWritableFile> file, std::atomic<uint64_t>& total)
      : FSWritableFileOwnerWrapper(std::move(file)), total_(total) {}

  IOStatus Append(const Slice& data, const IOOptions& options, IODebugContext* debug) override {
    total_ += data.size();
    return target()->Append(data, options, debug);
  }

  IOStatus Append(const Slice& data, const IOOptions& options,
                  const rocksdb::DataVerificationInfo& info, IODebugContext* debug) override {
    total_ += data.size();
    return target()->Append(data, options, info, debug);
  }

 private:
  std::atomic<uint64_t>& total_;
};

class FileSystem : public rocksdb::FileSystemWrapper {
 public:
  FileSystem(Disk& disk, std::atomic<uint64_t>& sst_bytes_written)
      : FileSystemWrapper(rocksdb::FileSystem::Default()),
        disk_(disk),
        sst_bytes_written_(sst_bytes_written) {}

  const char* Name() const override { return "ssdtable"; }

  // These files are small, and a direct read of one would have no pass.
  IOStatus NewSequentialFile(const std::string& path, const FileOptions& options,
                             std::unique_ptr<rocksdb::FSSequentialFile>* file,
                             IODebugContext* debug) override {
    FileOptions buffered = options;
    buffered.use_direct_reads = false;
    return target()->NewSequentialFile(path, buffered, file, debug);
  }

  IOStatus NewRandomAccessFile(const std::string& path, const FileOptions& options,
                               std::unique_ptr<rocksdb::FSRandomAccessFile>* file,
                               IODebugContext* debug) override {
    *file = std::make_unique<ReadFile>(disk_, path);
    if (Slice nothing; (*file)->Read(0, 0, {}, &nothing, nullptr, debug).ok()) {
      return IOStatus::OK();
    }
    // RocksDB acts on the kind of error, so its own file system gives the reason.
    const IOStatus status = target()->NewRandomAccessFile(path, options, file, debug);
    *file = status.ok() ? std::make_unique<ReadFile>(disk_, path) : nullptr;
    return status;
  }

  IOStatus NewWritableFile(const std::string& path, const FileOptions& options,
                           std::unique_ptr<rocksdb::FSWritableFile>* file,
                           IODebugContext* debug) override {
    const IOStatus status = target()->NewWritableFile(path, options, file, debug);
    // Bulk work writes each file under a draft's name first.
    if (status.ok() && (path.ends_with(".sst") || path.ends_with(".sst.part"))) {
      *file = std::make_unique<CountedFile>(std::move(*file), sst_bytes_written_);
    }
    return status;
  }

  IOStatus DeleteFile(const std::string& path, const IOOptions& options,
                      IODebugContext* debug) override {
    const IOStatus status = target()->DeleteFile(path, options, debug);
    disk_.forget(path);
    return status;
  }

 private:
  Disk& disk_;
  std::atomic<uint64_t>& sst_bytes_written_;
};

}  // namespace

Storage::Storage(const std::string& folder, bool direct, int most_descriptors)
    : disk_(direct ? direct_alignment(folder) : 0, most_descriptors),
      env_(rocksdb::NewCompositeEnv(std::make_shared<FileSystem>(disk_, sst_bytes_written_))) {}

Storage::~Storage() = default;

}  // namespace ssdtable
