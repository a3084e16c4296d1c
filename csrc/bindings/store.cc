#include <nanobind/stl/filesystem.h>

#include "bindings/common.h"
#include "store/codec.h"
#include "store/file_rows.h"
#include "store/keys.h"
#include "store/string_hash.h"

namespace ssdtable {

void bind_store(nb::module_& m) {
  using Tables = const Array1<const uint16_t>&;
  using Ids = const Array1<const int64_t>&;
  using In = const Array2<const uint8_t>&;
  using Out = const Array2<uint8_t>&;

  m.def(
      "hash_strings",
      [](const Array1<const uint8_t>& bytes, Ids offsets, const Array1<int64_t>& ids) {
        hash_strings(span(bytes), span(offsets), span(ids));
      },
      WithoutGil());

  nb::enum_<Dtype>(m, "Dtype")
      .value("float32", Dtype::kFloat32)
      .value("float16", Dtype::kFloat16)
      .value("bfloat16", Dtype::kBfloat16)
      .value("int8", Dtype::kInt8)
      .value("int4", Dtype::kInt4);
  nb::enum_<Distribution>(m, "Distribution")
      .value("constant", Distribution::kConstant)
      .value("uniform", Distribution::kUniform)
      .value("normal", Distribution::kNormal);

  nb::class_<Stream>(m, "Stream")
      .def(nb::init<uint64_t, int64_t, int64_t>())
      .def_ro("key", &Stream::key)
      .def_ro("row_offset", &Stream::row_offset)
      .def_ro("column_offset", &Stream::column_offset);
  nb::class_<Initializer>(m, "Initializer")
      .def(nb::init<Distribution, float, float, Stream, std::optional<int64_t>>(), "distribution"_a,
           "first"_a, "second"_a, "stream"_a, "zero_id"_a.none());
  nb::class_<FieldCopy>(m, "FieldCopy").def(nb::init<int64_t, int64_t, int64_t>());
  nb::class_<Layout>(m, "Layout").def(nb::init<int64_t, std::vector<FieldCopy>>());
  nb::class_<TableCodec>(m, "TableCodec")
      .def(nb::init<std::string, uint32_t, Initializer, std::vector<Layout>, int, Dtype>());

  nb::class_<Codec>(m, "Codec")
      .def(nb::init<int64_t, Dtype, std::vector<float>, std::vector<TableCodec>>())
      .def(
          "keys",
          [](const Codec& codec, Tables tables, Ids ids, Out keys) {
            codec.keys(tables.data(), ids.data(), matrix(keys));
          },
          WithoutGil())
      .def(
          "encode",
          [](const Codec& codec, Tables tables, In rows, const Array2<const float>& state,
             Out values) {
            codec.encode(tables.data(), matrix(rows), matrix(state), matrix(values));
          },
          WithoutGil())
      .def(
          "decode",
          [](const Codec& codec, Tables tables, Ids ids, In values,
             const Array1<const int32_t>& lengths, Out rows, const Array2<float>& state) {
            return codec.decode(tables.data(), ids.data(), matrix(values), lengths.data(),
                                matrix(rows), matrix(state));
          },
          WithoutGil())
      .def(
          "initial",
          [](const Codec& codec, int64_t first_id, Out keys, Out values) {
            codec.initial(first_id, matrix(keys), matrix(values));
          },
          WithoutGil());

  m.def("direct_alignment", &direct_alignment);
  nb::class_<FileReader>(m, "FileReader")
      .def(nb::init<size_t, int, int, int>())
      .def_prop_ro("reads", &FileReader::reads);
  nb::class_<RowFile>(m, "RowFile")
      .def(nb::init<std::filesystem::path, uint64_t, int64_t, int64_t>());
  nb::class_<RowSpan>(m, "RowSpan").def(nb::init<size_t, int64_t, int64_t>());
  nb::class_<RowWindow>(m, "RowWindow")
      .def(nb::init<std::string, int64_t, int64_t, int64_t, Dtype, Dtype>());
  nb::class_<FileRows>(m, "FileRows")
      .def(nb::init<FileReader&, std::vector<RowFile>, std::vector<RowSpan>, Dtype, int64_t>(),
           nb::keep_alive<1, 2>())
      .def(
          "read",
          [](const FileRows& rows, const RowWindow& window, Ids ids, Ids places, Out out) {
            return rows.read(window, ids.data(), span(places), matrix(out));
          },
          WithoutGil());

  m.def("key", [](uint32_t table, int64_t id) {
    uint8_t bytes[kKeyBytes];
    Key{table, id}.encode(bytes);
    return nb::bytes(bytes, kKeyBytes);
  });
  m.def(
      "keys_of",
      [](uint32_t table, Ids ids, Out keys) {
        for (size_t i = 0; i < ids.size(); ++i) Key{table, ids(i)}.encode(matrix(keys)[i]);
      },
      WithoutGil());
  m.def(
      "ids_of",
      [](In keys, const Array1<int64_t>& ids) {
        for (size_t i = 0; i < ids.size(); ++i) ids(i) = Key::decode(matrix(keys)[i]).id;
      },
      WithoutGil());
  m.def(
      "find_in_writes",
      [](In keys, const std::vector<std::pair<Array2<const uint8_t>, Array2<const uint8_t>>>& queue,
         Out values, const Array1<int32_t>& lengths) {
        std::vector<Write> writes;
        for (const auto& [k, v] : queue) writes.push_back({matrix(k), matrix(v)});
        find_in_writes(matrix(keys), writes, matrix(values), lengths.data());
      },
      WithoutGil());
  m.def(
      "narrow",
      [](Dtype dtype, const Array2<const float>& values, Out rows) {
        const auto from = matrix(values);
        for (int64_t i = 0; i < from.rows; ++i)
          narrow(dtype, from[i], from.columns, matrix(rows)[i]);
      },
      WithoutGil());
  m.def(
      "widen",
      [](Dtype dtype, In rows, const Array2<float>& values) {
        const auto to = matrix(values);
        for (int64_t i = 0; i < to.rows; ++i) widen(dtype, matrix(rows)[i], to.columns, to[i]);
      },
      WithoutGil());
}

}  // namespace ssdtable
