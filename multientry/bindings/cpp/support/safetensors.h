// A snapshot's file, as Python also reads and writes it. It is a safetensors file: the length of an
// index in 8 bytes, the index in JSON, then the filled part of each buffer.

// The eight hexadecimal digits after this key are the CRC of all the other bytes of the file.
inline constexpr std::string_view checksum_key = "\"checksum\":\"";

inline std::string checksum_digits(std::uint32_t crc) {
  char digits[9];
  std::snprintf(digits, sizeof digits, "%08lx", static_cast<unsigned long>(crc));
  return digits;
}

class SnapshotReader {
 public:
  explicit SnapshotReader(const std::string& path) : path_(path), source_(path) {}

  // `weights` gets the digest of the weights that the values were computed with.
  Status read(const State& state, Snapshot& values, std::string& weights) {
    if (source_.size() < 0) {
      return {Error::AccessFailed, "Cannot read " + path_ + ". Check the path."};
    }
    const std::string text = read_index();
    const Checksum checksum = check(text);
    if (checksum == Checksum::differs) return damaged();
    const Json index = JsonReader::read(text);
    const Json& metadata = index["__metadata__"];
    const std::int64_t version = metadata["version"].count();
    if (metadata["format"].text != "multientry.snapshot" || version < 1) return damaged();
    if (version > 2) {
      return {Error::NotSupported, path_ + " has a newer format than this header reads. "
                                           "Generate the header with a newer multientry."};
    }
    if (version > 1 && checksum == Checksum::absent) return damaged();
    weights = metadata["weights"].text;
    const Json pairs = JsonReader::read(metadata["complex"].text);
    const Json trimmed = JsonReader::read(metadata["trimmed"].text);
    for (std::size_t place = 0; place < index.keys.size(); ++place) {
      const std::string& key = index.keys[place];
      if (key == "__metadata__") continue;
      const std::string name = key == "__metadata__." ? "__metadata__" : key;
      const bool paired = std::any_of(pairs.items.begin(), pairs.items.end(),
                                      [&](const Json& pair) { return pair.text == name; });
      TensorPtr& value = values[name];
      Status status = read_tensor(index.at(place), paired, value);
      if (status.ok() && !trimmed[name].items.empty()) {
        status = pad(state, name, trimmed[name], value);
      }
      if (!status.ok()) return status;
    }
    return {};
  }

 private:
  Status damaged() const {
    return {Error::InvalidExternalData,
            path_ + " is not a snapshot, or is damaged. Name a file that snapshot.save wrote."};
  }

  std::string read_index() {
    std::int64_t length = 0;
    if (!source_.read(0, &length, 8) || length < 0 || length > source_.size() - 8 ||
        length > 100000000) {
      return {};
    }
    std::string text(static_cast<std::size_t>(length), ' ');
    data_start_ = 8 + length;
    return source_.read(8, text.data(), length) ? text : std::string();
  }

  Checksum check(const std::string& index) {
    const std::size_t key = index.find(checksum_key);
    if (key == std::string::npos) return Checksum::absent;
    const std::size_t digits = key + checksum_key.size();
    const auto offset = static_cast<std::int64_t>(8 + digits);
    std::uint32_t crc = 0;
    const bool matches = source_.add_to(crc, 0, offset) &&
                         source_.add_to(crc, offset + 8, source_.size()) &&
                         index.compare(digits, 8, checksum_digits(crc)) == 0;
    return matches ? Checksum::matches : Checksum::differs;
  }

  // A complex tensor is `paired`: it is stored as real numbers, with a last size of 2.
  Status read_tensor(const Json& entry, bool paired, TensorPtr& tensor) {
    const std::string stored = (paired ? "pair of " : "") + entry["dtype"].text;
    const ScalarType dtype = dtype_named(stored, &Dtype::stored);
    Integers shape;
    std::int64_t elements = 1;
    for (const Json& size : entry["shape"].items) {
      const std::int64_t length = size.count();
      if (length < 0 || length > INT32_MAX || shape.size() >= 16u + paired) return damaged();
      shape.push_back(length);
      elements *= std::max<std::int64_t>(length, 1);
      if (elements > UINT32_MAX) return damaged();
    }
    if (paired && (shape.size() == 0 || shape[shape.size() - 1] != 2)) return damaged();
    if (paired) shape.pop_back();
    const std::int64_t begin = entry["data_offsets"].at(0).count();
    const std::int64_t end = entry["data_offsets"].at(1).count();
    if (dtype == ScalarType::Undefined || begin < 0 || end > source_.size() - data_start_ ||
        end - begin != static_cast<std::int64_t>(size_in_bytes(dtype, shape))) {
      return damaged();
    }
    if (!(tensor = zeros(dtype, shape))) return out_of_memory();
    const bool whole = source_.read(data_start_ + begin, tensor->mutable_data_ptr(), end - begin);
    return whole ? Status{} : damaged();
  }

  // Replaces the filled part of a buffer with the whole.
  Status pad(const State& state, const std::string& name, const Json& entry, TensorPtr& tensor) {
    const View part = view_of(*tensor);
    Integers shape;
    for (const Json& size : entry["shape"].items) shape.push_back(size.count());
    if (Status status = state.check(name, part.dtype, shape); !status.ok()) return status;
    const std::string& digits = entry["fill"].text;
    if (digits.size() != 2 * part.item_size() ||
        !std::equal(shape.begin(), shape.end(), part.shape.begin(), part.shape.end(),
                    std::greater_equal<>())) {
      return damaged();
    }
    std::vector<std::uint8_t> fill;
    for (std::size_t at = 0; at < digits.size(); at += 2) {
      const unsigned long byte = std::strtoul(digits.substr(at, 2).c_str(), nullptr, 16);
      fill.push_back(static_cast<std::uint8_t>(byte));
    }
    TensorPtr whole = zeros(part.dtype, shape);
    if (!whole) return out_of_memory();
    if (!is_zero(fill.data(), fill.size())) {
      copy(view_of(*whole), {fill.data(), part.dtype, shape, Integers(shape.size())});
    }
    copy(corner(view_of(*whole), part.shape), part);
    tensor = std::move(whole);
    return {};
  }

  std::string path_;
  Source source_;
  std::int64_t data_start_ = 0;
};

// If this fails, an earlier file at `path` stays whole.
inline Status write_atomically(const std::string& path, const std::vector<std::string_view>& parts) {
  namespace files = std::filesystem;
  std::error_code error;
  const files::path target = files::weakly_canonical(path, error);
  const bool may_replace =
      !error && (!files::exists(target, error) || files::is_regular_file(target, error));
  // The draft's name is new to each thread and moment, and "x" refuses one that is taken.
  const auto now = std::chrono::system_clock::now().time_since_epoch().count();
  const std::string unique = std::to_string(now) + std::to_string(std::uintptr_t(&error));
  const files::path draft = target.parent_path() / ("." + unique + ".part");
  if (std::FILE* file = may_replace ? std::fopen(draft.string().c_str(), "wbx") : nullptr) {
    for (std::string_view part : parts) std::fwrite(part.data(), 1, part.size(), file);
    bool written = std::fflush(file) == 0 && std::ferror(file) == 0;
#if __has_include(<sys/mman.h>)
    written = written && ::fsync(fileno(file)) == 0;
#endif
    if (std::fclose(file) == 0 && written) {
      files::rename(draft, target, error);
      if (!error) return {};
    }
    files::remove(draft, error);
  }
  return {Error::AccessFailed, "Cannot write " + path + ". Name a file in a folder that exists, "
                                                        "is writable and has room."};
}

inline Status write_snapshot(const std::string& path, const State& state,
                             const std::string& weights) {
  if (!state.is_whole()) return half_written();
  auto views = state.views();
  // With the widest elements first, every tensor in the file is aligned.
  std::stable_sort(views.begin(), views.end(), [](const auto& first, const auto& second) {
    return first.second.item_size() > second.second.item_size();
  });
  std::string entries, pairs, trimmed;
  std::vector<TensorPtr> parts;
  std::int64_t end = 0;
  for (const auto& [name, whole] : views) {
    View part = trim(whole);
    if (!parts.emplace_back(clone(part))) return out_of_memory();
    if (part.shape != whole.shape) {
      const std::string fill = hexadecimal(last_element(whole), whole.item_size());
      trimmed += (trimmed.empty() ? "" : ",") + json_of(name) + ":{\"shape\":" +
                 json_of(whole.shape) + ",\"fill\":" + json_of(fill) + "}";
    }
    std::string stored = dtype_name(part.dtype, &Dtype::stored);
    if (stored.rfind("pair of ", 0) == 0) {
      stored.erase(0, 8);
      part.shape.push_back(2);
      pairs += (pairs.empty() ? "" : ",") + json_of(name);
    }
    const Integers offsets = {end, end + static_cast<std::int64_t>(parts.back()->nbytes())};
    end = offsets[1];
    entries += "," + json_of(name == "__metadata__" ? "__metadata__." : name) + ":{\"dtype\":" +
               json_of(stored) + ",\"shape\":" + json_of(part.shape) + ",\"data_offsets\":" +
               json_of(offsets) + "}";
  }
  std::string before = std::string(8, '\0') +
                       R"({"__metadata__":{"format":"multientry.snapshot","version":"2",)" +
                       std::string(checksum_key);
  std::string after = "\",\"weights\":" + json_of(weights) +
                      ",\"complex\":" + json_of("[" + pairs + "]") +
                      ",\"trimmed\":" + json_of("{" + trimmed + "}") + "}" + entries + "}";
  while ((before.size() + after.size()) % 8 != 0) after += ' ';
  // The 8 bytes of the length itself count here for the 8 digits of the checksum.
  const std::uint64_t length = before.size() + after.size();
  std::memcpy(before.data(), &length, 8);

  std::vector<std::string_view> pieces = {before, after};
  for (const TensorPtr& part : parts) {
    pieces.emplace_back(static_cast<const char*>(part->const_data_ptr()), part->nbytes());
  }
  std::uint32_t crc = 0;
  for (std::string_view piece : pieces) crc = crc_of(piece.data(), piece.size(), crc);
  const std::string digits = checksum_digits(crc);
  pieces.insert(pieces.begin() + 1, digits);
  return write_atomically(path, pieces);
}
