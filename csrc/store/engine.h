// The native engine: one RocksDB, a batch of keys at a time.
//
// ssdtable/store/engines/protocol.py states what each call means. All are thread-safe; close()
// waits for those in progress, and later ones throw.
#pragma once

#include <rocksdb/db.h>
#include <rocksdb/sst_file_writer.h>

#include <atomic>
#include <memory>
#include <optional>
#include <shared_mutex>
#include <string>
#include <tuple>
#include <vector>

#include "common/matrix.h"
#include "common/thread_pool.h"

namespace ssdtable {

class Engine {
 public:
  // Level, bytes, first key and last key.
  using File = std::tuple<int, uint64_t, std::string, std::string>;

  // `options` is in RocksDB's option-string syntax.
  Engine(const std::string& path, const std::string& options, bool read_only, int io_threads);

  void get(ConstBytes keys, Bytes values, int32_t* lengths);
  void put(ConstBytes keys, ConstBytes values);
  void erase(ConstBytes keys);
  int64_t scan(const std::string& start, const std::string& end, Bytes keys, Bytes values,
               int32_t* lengths);
  void erase_range(const std::string& start, const std::string& end);
  void ingest(const std::vector<std::string>& paths);
  void set_auto_compaction(bool enabled);
  void flush();
  void compact(const std::string& first, const std::string& last);
  void checkpoint(const std::string& path);
  std::vector<File> files();
  std::optional<std::string> property(const std::string& name);
  void close();

  const rocksdb::Options& options() const { return options_; }

 private:
  std::shared_lock<std::shared_mutex> use();
  void write(rocksdb::WriteBatch& batch);

  rocksdb::Options options_;
  int io_threads_;
  ThreadPool readers_;
  std::atomic<int64_t> tasks_run_ = 0;
  std::shared_mutex open_;
  std::unique_ptr<rocksdb::DB> db_;
};

// Reads every block of an SST, and throws if one fails its checksum.
void verify_sst(const std::string& path, const std::string& options);

// Writes one file for Engine::ingest. Keys must ascend. For one thread at a time.
class SstWriter {
 public:
  SstWriter(const Engine& engine, const std::string& path, bool filtered);
  void add(ConstBytes keys, ConstBytes values, const int32_t* lengths);  // or null, for all whole
  void finish();

 private:
  rocksdb::Options options_;
  rocksdb::SstFileWriter writer_;
};

}  // namespace ssdtable
