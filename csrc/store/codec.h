// Translates between rows in memory and the keys and values that an engine holds.
//
// A value is a layout tag, the row, then the fields that the manifest lists for that tag. In
// memory, rows and their state (the fields that the caller asked for) are separate arrays.
// One codec serves tables of one dim and dtype; `tables[i]` is an index into its list of them.
// It never changes, so any thread may use it.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "common/matrix.h"
#include "common/quantized.h"
#include "store/init.h"

namespace ssdtable {

struct FieldCopy {
  int64_t value_offset;  // bytes into the value
  int64_t state_offset;  // floats into the state
  int64_t floats;
};

struct Layout {
  int64_t value_bytes;
  std::vector<FieldCopy> fields;
};

struct TableCodec {
  std::string name;
  uint32_t number;
  Initializer init;
  std::vector<Layout> layouts;  // by tag
  int write_tag;                // the layout that is exactly the state, or -1 if there is none
  Dtype trained;                // an initial row is rounded to this first
};

struct Codec {
  int64_t dim;
  Dtype dtype;
  std::vector<float> initial_state;
  std::vector<TableCodec> codecs;

  int64_t row_bytes() const { return ssdtable::row_bytes(dtype, dim); }

  void keys(const uint16_t* tables, const int64_t* ids, Bytes out) const;

  void encode(const uint16_t* tables, ConstBytes rows, Matrix<const float> state,
              Bytes values) const;

  // Rows whose length is kMissing are computed; returns how many were.
  int64_t decode(const uint16_t* tables, const int64_t* ids, ConstBytes values,
                 const int32_t* lengths, Bytes rows, Matrix<float> state) const;

  // The keys and stateless values of the first table's initial rows, from `first_id` up.
  void initial(int64_t first_id, Bytes keys, Bytes values) const;

 private:
  void initial_row(const TableCodec& table, int64_t id, float* scratch, uint8_t* out) const;
};

// One row. It is rounded to nearest, and `out` need not be aligned.
void narrow(Dtype dtype, const float* values, int64_t dim, uint8_t* out);
void widen(Dtype dtype, const uint8_t* row, int64_t dim, float* out);
// Rounds `values` to `trained` in place first, as an initial row of a published table needs.
void narrow_through(Dtype trained, Dtype dtype, float* values, int64_t dim, uint8_t* out);

}  // namespace ssdtable
