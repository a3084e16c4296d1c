#include "store/codec.h"

#include <algorithm>
#include <cstring>

#include "common/errors.h"
#include "store/keys.h"

namespace ssdtable {

void narrow(Dtype dtype, const float* values, int64_t count, uint8_t* out) {
  with_dtype(dtype, [=]<class T>(T) {
    for (int64_t i = 0; i < count; ++i) {
      const typename T::Bits bits = T::nearest(values[i]);
      std::memcpy(out + i * sizeof bits, &bits, sizeof bits);
    }
  });
}

void widen(Dtype dtype, const uint8_t* elements, int64_t count, float* out) {
  with_dtype(dtype, [=]<class T>(T) {
    for (int64_t i = 0; i < count; ++i) {
      typename T::Bits bits;
      std::memcpy(&bits, elements + i * sizeof bits, sizeof bits);
      out[i] = T::widen(bits);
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
      table.init.fill(ids[i], dim, fresh.data());
      narrow(dtype, fresh.data(), dim, rows[i]);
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

void Codec::initial(int64_t first_id, Bytes keys, Bytes values) const {
  SSDTABLE_CHECK(values.columns == 1 + row_bytes() && keys.rows == values.rows);
  const TableCodec& table = codecs.front();
  std::vector<float> fresh(dim);
  for (int64_t i = 0; i < keys.rows; ++i) {
    Key{table.number, first_id + i}.encode(keys[i]);
    table.init.fill(first_id + i, dim, fresh.data());
    values[i][0] = 0;
    narrow(dtype, fresh.data(), dim, values[i] + 1);
  }
}

}  // namespace ssdtable
