#include "store/reader/reader.h"

#if __has_include(<rocksdb/advanced_cache.h>)
#include <rocksdb/advanced_cache.h>  // has the class from RocksDB 8 on
#endif

#include <array>

#include "store/io/sharing.h"
#include "store/keys.h"
#include "store/status.h"

namespace ssdtable {
namespace {

// Caching a data block costs a copy and an eviction, and it is seldom read again. RocksDB's indexes
// and filters come in by the same switch, but are wanted so often that some calls are enough.
constexpr uint64_t kMultiGetsPerCacheFill = 8;
// Scans, compactions and MultiGet always have this part of the block cache.
constexpr uint64_t kKeptCacheDivisor = 16;

}  // namespace

Reader::Reader(rocksdb::DB& db, const PendingRows& pending, Disk& disk, rocksdb::Cache& block_cache,
               int io_threads)
    : db_(db),
      pending_(pending),
      disk_(disk),
      block_cache_(block_cache),
      io_threads_(io_threads),
      queues_(queues_for(io_threads)),
      residency_(disk, block_cache.GetCapacity() / kKeptCacheDivisor * (kKeptCacheDivisor - 1),
                 [&block_cache, shared_bytes = block_cache.GetCapacity()](uint64_t used_bytes) {
                   block_cache.SetCapacity(shared_bytes - std::min(shared_bytes, used_bytes));
                 }),
      contents_(db, residency_) {}

Reader::Counters Reader::counters() {
  return {keys_, multi_get_keys_, disk_reads_, residency_.used_bytes()};
}

// Rows leave `pending_` only once they are in a file, so the files must be listed after this call.
Buffer<int64_t> Reader::rows_for_files(const Batch& batch) {
  Buffer<int64_t> rows = key_order(batch.keys);
  std::erase_if(rows, [&](int64_t row) { return batch.lengths[row] != kMissing; });
  keys_ += rows.size();
  pending_.answer(batch, rows);
  return rows;
}

void Reader::get(const Batch& batch) {
  const Buffer<int64_t> rows = rows_for_files(batch);
  if (rows.empty()) return;
  const int64_t count = std::ssize(rows);
  const Contents::Snapshot snapshot = contents_.snapshot();
  residency_.count_batch(count);

  std::mutex mutex;
  std::vector<int64_t> undecided;
  const auto search_piece = [&](std::span<const int64_t> piece) {
    const std::vector<int64_t> left = search(snapshot, batch, piece);
    const std::lock_guard lock(mutex);
    undecided.insert(undecided.end(), left.begin(), left.end());
  };
  if (disk_.has_queue()) {
    in_pieces(rows, keys_per_queue(count, queues_), queues_, search_piece);
  } else {
    in_pieces(rows, keys_per_thread(count, io_threads_), io_threads_, search_piece);
  }
  std::ranges::sort(undecided, {}, [&](int64_t row) { return Key::decode(batch.keys[row]); });
  ask_rocksdb_in_parallel(batch, undecided);
}

std::vector<int64_t> Reader::search(const Contents::Snapshot& snapshot, const Batch& batch,
                                    std::span<const int64_t> rows) {
  std::vector<sst::Query> queries;
  std::vector<int64_t> undecided;
  queries.reserve(rows.size());
  for (const int64_t row : rows) {
    const sst::Position position = sst::position_of({batch.keys[row], kKeyBytes});
    if (snapshot.unflushed.holds(position)) {
      undecided.push_back(row);
    } else {
      queries.push_back({position, sst::filter_hash(batch.keys[row]), row});
    }
  }
  const std::vector<int64_t> left =
      find_in_files(*snapshot.runs, std::move(queries), batch, residency_, disk_);
  undecided.insert(undecided.end(), left.begin(), left.end());
  return undecided;
}

void Reader::multi_get(const Batch& batch) {
  ask_rocksdb_in_parallel(batch, rows_for_files(batch));
}

void Reader::ask_rocksdb_in_parallel(const Batch& batch, std::span<const int64_t> rows) {
  in_pieces(rows, keys_per_thread(std::ssize(rows), io_threads_), io_threads_,
            [&](std::span<const int64_t> piece) { ask_rocksdb(batch, piece); });
}

void Reader::ask_rocksdb(const Batch& batch, std::span<const int64_t> rows) {
  multi_get_keys_ += rows.size();
  for (size_t count = 0; !rows.empty(); rows = rows.subspan(count)) {
    count = std::min<size_t>(rows.size(), kMostKeysPerThread);
    std::array<rocksdb::Slice, kMostKeysPerThread> keys;
    std::array<rocksdb::PinnableSlice, kMostKeysPerThread> values;
    std::array<rocksdb::Status, kMostKeysPerThread> statuses;
    for (size_t i = 0; i < count; ++i) {
      keys[i] = {reinterpret_cast<const char*>(batch.keys[rows[i]]), kKeyBytes};
    }
    rocksdb::ReadOptions options;
    options.fill_cache = multi_gets_++ % kMultiGetsPerCacheFill == 0 ||
                         block_cache_.GetUsage() < block_cache_.GetCapacity() / 8 * 7;
    db_.MultiGet(options, db_.DefaultColumnFamily(), count, keys.data(), values.data(),
                 statuses.data(), /*sorted_input=*/true);
    for (size_t i = 0; i < count; ++i) {
      if (statuses[i].IsNotFound()) continue;
      check(statuses[i]);
      batch.set_value(rows[i], values[i].data(), values[i].size());
    }
  }
}

void Reader::in_pieces(std::span<const int64_t> rows, int64_t piece_rows, int threads,
                       const std::function<void(std::span<const int64_t>)>& work) {
  const int64_t count = std::ssize(rows);
  threads_.run((count + piece_rows - 1) / piece_rows, threads, [&](int64_t piece) {
    const int64_t start = piece * piece_rows;
    const uint64_t reads_before = Disk::reads_by_this_thread();
    work(rows.subspan(start, std::min(piece_rows, count - start)));
    disk_reads_ += Disk::reads_by_this_thread() - reads_before;
  });
}

}  // namespace ssdtable
