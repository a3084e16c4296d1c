// The rows of word2vec's two formats; GloVe and fastText share the text one. Tokens are any bytes.
//
// A parser fills `rows`, and for each row three `places`: where its token starts and ends in the
// input, and its line. It returns when the input or `rows` ends.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "common/matrix.h"

namespace ssdtable {

struct TextStyle {
  bool tokens;  // otherwise a line is numbers alone
  bool comma;   // for a decimal point
};

// Whole lines. The last `rows.columns` fields of a line are numbers, and what comes before them is
// the token, which may hold spaces. Returns the number of rows, or fails with "line N: ...".
int64_t parse_lines(std::string_view text, int64_t first_line, TextStyle style, Matrix<float> rows,
                    int64_t* places);

// Binary records: any newlines, a token, a space and the floats. Returns the number of whole ones,
// and their bytes.
std::pair<int64_t, int64_t> parse_records(std::string_view data, Matrix<float> rows,
                                          int64_t* places);

// A line for each row, with a space before each number, in the fewest digits that read back.
std::string format_rows(Matrix<const float> rows);

}  // namespace ssdtable
