// Reading a snapshot that Python saved. It is a safetensors file: the length of an index in 8
// bytes, the index in JSON, then the tensors' bytes.

class SnapshotFile {
 public:
  explicit SnapshotFile(const std::string& path)
      : path_(path), file_(path, std::ios::binary | std::ios::ate), size_(file_.tellg()) {}

  // `weights` gets the digest of the weights that the state was computed with.
  Status read(Snapshot& values, std::string& weights) {
    if (!file_) return {Error::AccessFailed, "Cannot read " + path_ + ". Check the path."};
    const Json index = read_index();
    const Json& metadata = index["__metadata__"];
    if (metadata["format"].text != "multientry.snapshot") return damaged();
    if (metadata["version"].text != "1") {
      return {Error::NotSupported, path_ + " has a newer format than this header reads. "
                                           "Generate the header with a newer multientry."};
    }
    weights = metadata["weights"].text;
    const Json pairs = JsonReader::read(metadata["complex"].text);
    for (std::size_t place = 0; place < index.keys.size(); ++place) {
      const std::string& key = index.keys[place];
      if (key == "__metadata__") continue;
      const std::string name = key == "__metadata__." ? "__metadata__" : key;
      const bool paired = std::any_of(pairs.items.begin(), pairs.items.end(),
                                      [&](const Json& pair) { return pair.text == name; });
      if (Status status = read_tensor(index.at(place), paired, values[name]); !status.ok()) {
        return status;
      }
    }
    return {};
  }

 private:
  Status damaged() const {
    return {Error::InvalidExternalData,
            path_ + " is not a snapshot, or is damaged. Name a file that snapshot.save wrote."};
  }

  bool read_at(std::int64_t offset, void* target, std::int64_t count) {
    return static_cast<bool>(file_.seekg(offset).read(static_cast<char*>(target), count));
  }

  Json read_index() {
    std::int64_t length = 0;
    if (!read_at(0, &length, 8) || length < 0 || length > size_ - 8 || length > 100000000) {
      return {};
    }
    std::string text(static_cast<std::size_t>(length), ' ');
    data_start_ = 8 + length;
    return read_at(8, text.data(), length) ? JsonReader::read(text) : Json{};
  }

  // A complex tensor is `paired`: it is stored as real numbers, with a last size of 2.
  Status read_tensor(const Json& entry, bool paired, TensorPtr& tensor) {
    const std::string stored = (paired ? "pair of " : "") + entry["dtype"].text;
    const ScalarType dtype = dtype_named(stored, &Dtype::stored);
    Integers shape;
    std::int64_t elements = 1;
    for (const Json& size : entry["shape"].items) {
      const std::int64_t length = shape.emplace_back(size.count());
      if (length < 0 || length > INT32_MAX) return damaged();
      elements *= std::max<std::int64_t>(length, 1);
      if (elements > UINT32_MAX || shape.size() > 16u + paired) return damaged();
    }
    if (paired && (shape.empty() || shape.back() != 2)) return damaged();
    if (paired) shape.pop_back();
    const std::int64_t begin = entry["data_offsets"].at(0).count();
    const std::int64_t end = entry["data_offsets"].at(1).count();
    if (dtype == ScalarType::Undefined || begin < 0 || end > size_ - data_start_ ||
        end - begin != static_cast<std::int64_t>(size_in_bytes(dtype, shape))) {
      return damaged();
    }
    if (!(tensor = zeros(dtype, shape))) return out_of_memory();
    const bool whole = read_at(data_start_ + begin, tensor->mutable_data_ptr(), end - begin);
    return whole ? Status{} : damaged();
  }

  std::string path_;
  std::ifstream file_;
  std::int64_t size_;
  std::int64_t data_start_ = 0;
};
