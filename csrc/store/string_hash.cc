// It follows XXH64's specification, so that a build without the xxHash library has it too.
#include "store/string_hash.h"

#include <array>
#include <bit>
#include <cstring>

#include "common/errors.h"

namespace ssdtable {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kP1 = 0x9E3779B185EBCA87, kP2 = 0xC2B2AE3D27D4EB4F, kP3 = 0x165667B19E3779F9,
                   kP4 = 0x85EBCA77C2B2AE63, kP5 = 0x27D4EB2F165667C5;

template <class Word>
uint64_t take(std::span<const uint8_t>& rest) {
  Word word;
  std::memcpy(&word, rest.data(), sizeof word);
  rest = rest.subspan(sizeof word);
  return word;
}

uint64_t absorb(uint64_t lane, uint64_t word) { return std::rotl(lane + word * kP2, 31) * kP1; }

// Consumes every whole stripe of 32 bytes.
uint64_t hash_stripes(std::span<const uint8_t>& rest) {
  std::array<uint64_t, 4> lanes{kP1 + kP2, kP2, 0, -kP1};
  while (rest.size() >= 32) {
    for (uint64_t& lane : lanes) lane = absorb(lane, take<uint64_t>(rest));
  }
  uint64_t hash = std::rotl(lanes[0], 1) + std::rotl(lanes[1], 7) + std::rotl(lanes[2], 12) +
                  std::rotl(lanes[3], 18);
  for (const uint64_t lane : lanes) hash = (hash ^ absorb(0, lane)) * kP1 + kP4;
  return hash;
}

uint64_t xxh64(std::span<const uint8_t> rest) {
  const uint64_t length = rest.size();
  uint64_t hash = (length >= 32 ? hash_stripes(rest) : kP5) + length;
  while (rest.size() >= 8) hash = std::rotl(hash ^ absorb(0, take<uint64_t>(rest)), 27) * kP1 + kP4;
  if (rest.size() >= 4) hash = std::rotl(hash ^ take<uint32_t>(rest) * kP1, 23) * kP2 + kP3;
  while (!rest.empty()) hash = std::rotl(hash ^ take<uint8_t>(rest) * kP5, 11) * kP1;
  hash = (hash ^ hash >> 33) * kP2;
  hash = (hash ^ hash >> 29) * kP3;
  return hash ^ hash >> 32;
}

}  // namespace

void hash_strings(std::span<const uint8_t> bytes, std::span<const int64_t> offsets,
                  std::span<int64_t> ids) {
  SSDTABLE_CHECK(offsets.size() == ids.size() + 1);
  for (size_t i = 0; i < ids.size(); ++i) {
    const size_t start = size_t(offsets[i]), end = size_t(offsets[i + 1]);
    SSDTABLE_CHECK(start <= end && end <= bytes.size());
    ids[i] = int64_t(xxh64(bytes.subspan(start, end - start)));
  }
}

}  // namespace ssdtable
