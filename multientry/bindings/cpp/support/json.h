// Enough JSON for a file's manifest and a snapshot's index.

struct Json {
  // A string's content, or a number or a word as it is written.
  std::string text;
  // An object's keys, in the order of its items.
  std::vector<std::string> keys;
  std::vector<Json> items;

  // The item, or an empty value if there is none.
  const Json& at(std::size_t index) const {
    static const Json absent{};
    return index < items.size() ? items[index] : absent;
  }

  const Json& operator[](std::string_view key) const {
    const auto found = std::find(keys.begin(), keys.end(), key);
    return at(found == keys.end() ? items.size() : static_cast<std::size_t>(found - keys.begin()));
  }

  // The value if it is a count, or else -1.
  std::int64_t count() const {
    const bool digits = text.find_first_not_of("0123456789") == std::string::npos;
    return digits && !text.empty() && text.size() < 19 ? std::atoll(text.c_str()) : -1;
  }
};

class JsonReader {
 public:
  // An empty value if the text is not JSON.
  static Json read(std::string_view text) {
    JsonReader reader(text);
    Json json;
    return reader.value(json, 0) ? std::move(json) : Json{};
  }

 private:
  explicit JsonReader(std::string_view text) : rest_(text) {}

  std::string_view take(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  bool skip(char expected) {
    take(rest_.find_first_not_of(" \t\r\n"));
    return !rest_.empty() && rest_.front() == expected && !take(1).empty();
  }

  bool value(Json& json, int depth) {
    if (skip('"')) return string(json.text);
    const bool object = skip('{');
    if (!object && !skip('[')) {
      json.text = take(rest_.find_first_of(",]} \t\r\n"));
      return !json.text.empty();
    }
    const char end = object ? '}' : ']';
    if (skip(end)) return true;
    // The limit keeps a damaged file from overflowing the stack.
    if (depth > 128) return false;
    do {
      if (object && !(skip('"') && string(json.keys.emplace_back()) && skip(':'))) return false;
      if (!value(json.items.emplace_back(), depth + 1)) return false;
    } while (skip(','));
    return skip(end);
  }

  bool string(std::string& text) {
    while (true) {
      text += take(rest_.find_first_of("\"\\"));
      if (rest_.empty()) return false;
      if (take(1) == "\"") return true;
      const std::string_view escape = take(1);
      const std::size_t control = std::string_view("bfnrt").find(escape);
      if (escape == "u") {
        append_utf8(text, code_point());
      } else if (control != std::string_view::npos) {
        text += "\b\f\n\r\t"[control];
      } else {
        text += escape;
      }
    }
  }

  unsigned long code_unit() { return std::strtoul(std::string(take(4)).c_str(), nullptr, 16); }

  unsigned long code_point() {
    const unsigned long high = code_unit();
    if ((high & 0xFC00) != 0xD800 || rest_.substr(0, 2) != "\\u") return high;
    take(2);
    return 0x10000 + ((high & 0x3FF) << 10) + (code_unit() & 0x3FF);
  }

  static void append_utf8(std::string& text, unsigned long point) {
    static constexpr unsigned long leads[] = {0x00, 0xC0, 0xE0, 0xF0};
    int tail = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    text += static_cast<char>(leads[tail] | (point >> (6 * tail)));
    while (tail-- > 0) text += static_cast<char>(0x80 | ((point >> (6 * tail)) & 0x3F));
  }

  std::string_view rest_;
};

inline std::string hexadecimal(const std::uint8_t* data, std::size_t size) {
  std::string text;
  for (; size > 0; --size, ++data) {
    for (int digit : {*data >> 4, *data & 15}) text += "0123456789abcdef"[digit];
  }
  return text;
}

inline std::string json_of(std::string_view text) {
  std::string quoted = "\"";
  for (const unsigned char byte : text) {
    if (byte == '"' || byte == '\\') quoted += '\\';
    quoted += byte < 32 ? "\\u00" + hexadecimal(&byte, 1) : std::string(1, static_cast<char>(byte));
  }
  return quoted + "\"";
}

inline std::string json_of(const Integers& numbers) {
  std::string list;
  for (std::int64_t number : numbers) list += (list.empty() ? "" : ",") + std::to_string(number);
  return "[" + list + "]";
}
