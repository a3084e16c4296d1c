#include "store/codec.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "common/errors.h"
#include "store/keys.h"

namespace ssdtable {

namespace {

// A value that is not finite gives a scale that is not, so that the row's reader can tell.
template <class Q>
void quantize(const float* values, int64_t dim, uint8_t* out) {
  float lowest = values[0], highest = values[0], poison = 0;
  for (int64_t c = 0; c < dim; ++c) {
    lowest = std::min(lowest, values[c]);
    highest = std::max(highest, values[c]);
    poison += values[c] * 0;
  }
  const float header[] = {(highest - lowest) / Q::kLargest + poison, lowest};
  std::memset(out, 0, Q::row_bytes(dim));
  std::memcpy(out, header, sizeof header);
  if (!(header[0] > 0 && std::isfinite(header[0]))) return;
  for (int64_t c = 0; c < dim; ++c) {
    const int code = std::min(Q::kLargest, int((values[c] - lowest) / header[0] + 0.5f));
    out[Q::kHeaderBytes + c * Q::kBits / 8] |= code << c * Q::kBits % 8;
  }
}

}  // namespace

void narrow(Dtype dtype, const float* values, int64_t dim, uint8_t* out) {
  if (is_quantized(dtype)) {
    return with_quantized(dtype, [=]<class Q>(Q) { quantize<Q>(values, dim, out); });
  }
  with_dtype(dtype, [=]<class T>(T) {
    for (int64_t c = 0; c < dim; ++c) {
      const typename T::Bits bits = T::nearest(values[c]);
      std::memcpy(out + c * sizeof bits, &bits, sizeof bits);
    }
  });
}

void narrow_through(Dtype trained, Dtype dtype, float* values, int64_t dim, uint8_t* out) {
  if (trained != dtype) {
    with_dtype(trained, [=]<class T>(T) {
      for (int64_t c = 0; c < dim; ++c) values[c] = T::widen(T::nearest(values[c]));
    });
  }
  narrow(dtype, values, dim, out);
}

void widen(Dtype dtype, const uint8_t* row, int64_t dim, float* out) {
  if (is_quantized(dtype)) {
    return with_quantized(dtype, [=]<class Q>(Q) {
      for (int64_t c = 0; c < dim; ++c) out[c] = Q::widen(row, c);
    });
  }
  with_dtype(dtype, [=]<class T>(T) {
    for (int64_t c = 0; c < dim; ++c) {
      typename T::Bits bits;
      std::memcpy(&bits, row + c * sizeof bits, sizeof bits);
      out[c] = T::widen(bits);
    }
  });
}

void Codec::keys(const uint16_t* tables, const int64_t* ids, Bytes out) const {
  for (int64_t i = 0; i < out.rows; ++i) Key{codecs.at(tables[i]).number, ids[i]}.encode(out[i]);
}

void Codec::encode(const uint16_t* tables, ConstBytes rows, Matrix<const float> state,
                   Bytes values) const {
  SSDTABLE_CHECK(values.columns == 1 + rows.columns + state.columns * 4);
  for (int64_t i = 0; i < rows.rows; ++i) {
    const int tag = codecs.at(tables[i]).write_tag;
    SSDTABLE_CHECK(tag >= 0);
    values[i][0] = uint8_t(tag);
    std::memcpy(values[i] + 1, rows[i], rows.columns);
    if (state.columns > 0) std::memcpy(values[i] + 1 + rows.columns, state[i], state.columns * 4);
  }
}

int64_t Codec::decode(const uint16_t* tables, const int64_t* ids, ConstBytes values,
                      const int32_t* lengths, Bytes rows, Matrix<float> state) const {
  SSDTABLE_CHECK(rows.columns == row_bytes() && state.columns == std::ssize(initial_state));
  std::vector<float> fresh(dim);
  int64_t computed = 0;
  for (int64_t i = 0; i < rows.rows; ++i) {
    const TableCodec& table = codecs.at(tables[i]);
    std::ranges::copy(initial_state, state[i]);
    if (lengths[i] == kMissing) {
      initial_row(table, ids[i], fresh.data(), rows[i]);
      ++computed;
      continue;
    }
    const uint8_t* value = values[i];
    if (lengths[i] == 0 || value[0] >= table.layouts.size() ||
        lengths[i] != table.layouts[value[0]].value_bytes) {
      fail(kCorruption, "row ", ids[i], " of table \"", table.name, "\" is stored in ", lengths[i],
           " bytes that fit none of the table's layouts; restore a snapshot");
    }
    std::memcpy(rows[i], value + 1, rows.columns);
    for (const FieldCopy& field : table.layouts[value[0]].fields) {
      std::memcpy(state[i] + field.state_offset, value + field.value_offset, field.floats * 4);
    }
  }
  return computed;
}

void Codec::initial_row(const TableCodec& table, int64_t id, float* scratch, uint8_t* out) const {
  table.init.fill(id, dim, scratch);
  narrow_through(table.trained, dtype, scratch, dim, out);
}

void Codec::initial(int64_t first_id, Bytes keys, Bytes values) const {
  SSDTABLE_CHECK(values.columns == 1 + row_bytes() && keys.rows == values.rows);
  const TableCodec& table = codecs.front();
  std::vector<float> fresh(dim);
  for (int64_t i = 0; i < keys.rows; ++i) {
    Key{table.number, first_id + i}.encode(keys[i]);
    values[i][0] = 0;
    initial_row(table, first_id + i, fresh.data(), values[i] + 1);
  }
}

}  // namespace ssdtable
