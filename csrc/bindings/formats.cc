#include "bindings/common.h"
#include "formats/word2vec.h"

namespace ssdtable {

void bind_formats(nb::module_& m) {
  using Rows = const Array2<float>&;
  using Places = const Array2<int64_t>&;

  m.def("parse_lines", [](const nb::bytes& text, int64_t first_line, bool tokens, bool comma,
                          Rows rows, Places places) {
    const std::string_view view(text.c_str(), text.size());
    const nb::gil_scoped_release released;
    return parse_lines(view, first_line, {tokens, comma}, matrix(rows), places.data());
  });
  m.def("parse_records", [](const nb::bytes& data, Rows rows, Places places) {
    return parse_records({data.c_str(), data.size()}, matrix(rows), places.data());
  });
  m.def("format_rows", [](const Array2<const float>& rows) {
    const std::string text = format_rows(matrix(rows));
    return nb::bytes(text.data(), text.size());
  });
}

}  // namespace ssdtable
