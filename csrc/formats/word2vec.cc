#include "formats/word2vec.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>

#include "common/errors.h"

namespace ssdtable {
namespace {

using std::string_view;

constexpr size_t kMostShownBytes = 40;

bool is_blank(char c) { return c == ' ' || c == '\t' || c == '\r'; }

string_view trim_end(string_view text) {
  while (!text.empty() && is_blank(text.back())) text.remove_suffix(1);
  return text;
}

string_view trim_start(string_view text) {
  while (!text.empty() && is_blank(text.front())) text.remove_prefix(1);
  return text;
}

string_view last_field(string_view text) {
  const auto blank = std::find_if(text.rbegin(), text.rend(), is_blank);
  return text.substr(text.rend() - blank);
}

// A number too large for a float becomes infinite, which the caller refuses like any other.
bool parse_number(string_view field, bool comma, float& out) {
  std::string pointed;
  if (comma) {
    if (field.find('.') != string_view::npos) return false;
    pointed = field;
    std::ranges::replace(pointed, ',', '.');
    field = pointed;
  }
  if (field.starts_with('+') && !field.starts_with("+-")) field.remove_prefix(1);
  const char *const first = field.data(), *const last = first + field.size();
  std::from_chars_result result = std::from_chars(first, last, out);
  if (result.ec == std::errc::result_out_of_range) {
    long double wide = 0;
    result = std::from_chars(first, last, wide);
    out = std::abs(wide) > 1 ? std::copysign(HUGE_VALF, wide > 0 ? 1.0f : -1.0f) : float(wide);
  }
  return result.ec == std::errc() && result.ptr == last;
}

// The usual line: a word, then numbers, with one space before each.
bool parse_plain(string_view line, float* row, int64_t dim, string_view& token) {
  const char* const end = line.data() + line.size();
  const char* at = std::find_if(line.data(), end, is_blank);
  token = {line.data(), at};
  for (int64_t column = 0; column < dim; ++column) {
    if (at == end || *at != ' ') return false;
    const auto [next, error] = std::from_chars(at + 1, end, row[column]);
    if (error != std::errc()) return false;
    at = next;
  }
  return at == end && !token.empty();
}

// Any line, from its end. Returns the token.
string_view parse_any(string_view line, int64_t number, TextStyle style, float* row, int64_t dim) {
  string_view rest = line;
  for (int64_t found = 0; found < dim; ++found) {
    const string_view field = last_field(rest = trim_end(rest));
    rest.remove_suffix(field.size());
    const bool is_first = trim_end(rest).empty();
    const bool is_number = parse_number(field, style.comma, row[dim - 1 - found]);
    if (field.empty() || (style.tokens && (rest.empty() || (is_first && !is_number)))) {
      fail(kInvalidValue, "line ", number, ": it has ", found, " values, not ", dim);
    }
    if (!is_number) {
      fail(kInvalidValue, "line ", number, ": \"", field.substr(0, kMostShownBytes),
           "\" is not a number, where value ", dim - found, " of ", dim, " should be");
    }
  }
  const string_view token = trim_start(trim_end(rest));
  string_view extra = last_field(token);
  if (extra.ends_with(',') || extra.ends_with(';')) extra.remove_suffix(1);
  float ignored;
  if (style.tokens
          ? last_field(token).size() < token.size() && parse_number(extra, style.comma, ignored)
          : !token.empty()) {
    fail(kInvalidValue, "line ", number, ": it has more than ", dim, " values",
         style.tokens ? ", or a token that ends in a space and a number" : "");
  }
  // A token of blanks alone is all that comes before the separator.
  return token.empty() && style.tokens ? rest.substr(0, rest.size() - 1) : token;
}

}  // namespace

int64_t parse_lines(string_view text, int64_t first_line, TextStyle style, Matrix<float> rows,
                    int64_t* places) {
  int64_t count = 0;
  for (size_t at = 0; at < text.size() && count < rows.rows; ++first_line) {
    const size_t end = std::min(text.find('\n', at), text.size());
    const string_view line = trim_end(text.substr(at, end - at));
    at = end + 1;
    if (line.empty()) continue;
    string_view token;
    if (style.comma || !style.tokens || !parse_plain(line, rows[count], rows.columns, token)) {
      token = parse_any(line, first_line, style, rows[count], rows.columns);
    }
    int64_t* place = places + 3 * count++;
    place[0] = token.data() - text.data();
    place[1] = place[0] + token.size();
    place[2] = first_line;
  }
  return count;
}

std::pair<int64_t, int64_t> parse_records(string_view data, Matrix<float> rows, int64_t* places) {
  const size_t row_bytes = rows.columns * sizeof(float);
  int64_t count = 0;
  size_t used = 0;
  for (; count < rows.rows; ++count) {
    const size_t start = data.find_first_not_of('\n', used), space = data.find(' ', start);
    if (space == string_view::npos || data.size() - space - 1 < row_bytes) break;
    std::memcpy(rows[count], data.data() + space + 1, row_bytes);
    places[3 * count] = start;
    places[3 * count + 1] = space;
    used = space + 1 + row_bytes;
  }
  return {count, used};
}

std::string format_rows(Matrix<const float> rows) {
  std::string text;
  char digits[32] = " ";
  for (int64_t row = 0; row < rows.rows; ++row) {
    for (int64_t column = 0; column < rows.columns; ++column) {
      text.append(digits, std::to_chars(digits + 1, std::end(digits), rows[row][column]).ptr);
    }
    text += '\n';
  }
  return text;
}

}  // namespace ssdtable
