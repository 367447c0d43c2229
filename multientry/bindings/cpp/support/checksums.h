// The checksums of programs and snapshots. Both are the CRC-32 of zlib.

inline std::uint32_t crc_of(const void* data, std::size_t size, std::uint32_t crc) {
  const auto* next = static_cast<const std::uint8_t*>(data);
  crc = ~crc;
#if defined(__ARM_FEATURE_CRC32) && defined(__aarch64__)
  for (std::uint64_t word; size >= 8; next += 8, size -= 8) {
    std::memcpy(&word, next, 8);
    crc = __crc32d(crc, word);
  }
  for (; size > 0; --size) crc = __crc32b(crc, *next++);
#else
  // Row n holds the CRC of each byte followed by n zeros, so a step can take 16 bytes at once.
  static const struct Table {
    std::uint32_t rows[16][256];
    Table() {
      for (std::uint32_t byte = 0; byte < 256; ++byte) {
        std::uint32_t value = byte;
        for (auto& row : rows) {
          for (int bit = 0; bit < 8; ++bit) value = (value >> 1) ^ (value & 1 ? 0xEDB88320u : 0);
          row[byte] = value;
        }
      }
    }
    std::uint32_t four(std::uint32_t word, int row) const {
      return rows[row + 3][word & 255] ^ rows[row + 2][(word >> 8) & 255] ^
             rows[row + 1][(word >> 16) & 255] ^ rows[row][word >> 24];
    }
  } table;
  for (std::uint32_t words[4]; size >= 16; next += 16, size -= 16) {
    std::memcpy(words, next, 16);
    crc = table.four(words[3], 0) ^ table.four(words[2], 4) ^ table.four(words[1], 8) ^
          table.four(words[0] ^ crc, 12);
  }
  for (; size > 0; --size) crc = (crc >> 8) ^ table.rows[0][(crc ^ *next++) & 255];
#endif
  return ~crc;
}

// The bytes of a file or of a data loader. They are read in pieces, so none stay in memory.
class Source {
 public:
  explicit Source(const std::string& path) : file_(path, std::ios::binary | std::ios::ate) {
    std::error_code error;
    if (file_ && std::filesystem::is_regular_file(path, error)) size_ = file_.tellg();
  }

  explicit Source(const executorch::runtime::DataLoader& loader) : loader_(&loader) {
    if (const auto size = loader.size(); size.ok()) size_ = static_cast<std::int64_t>(*size);
  }

  // It is negative if the source cannot be read.
  std::int64_t size() const { return size_; }

  bool read(std::int64_t offset, void* target, std::int64_t count) {
    if (offset < 0 || count < 0 || count > size_ - offset) return false;
    file_.clear();
    if (loader_ == nullptr) return !!file_.seekg(offset).read(static_cast<char*>(target), count);
    using Segment = executorch::runtime::DataLoader::SegmentInfo;
    const auto piece = loader_->load(static_cast<std::size_t>(offset),
                                     static_cast<std::size_t>(count),
                                     Segment(Segment::Type::Program));
    if (piece.ok()) std::memcpy(target, piece->data(), static_cast<std::size_t>(count));
    return piece.ok();
  }

  // Continues `crc` over the bytes from `begin` up to `end`.
  bool add_to(std::uint32_t& crc, std::int64_t begin, std::int64_t end) {
    constexpr std::int64_t most = 1 << 18;
    std::vector<char> piece(most);
    for (; begin < end; begin += most) {
      const std::int64_t count = (std::min)(most, end - begin);
      if (!read(begin, piece.data(), count)) return false;
      crc = crc_of(piece.data(), static_cast<std::size_t>(count), crc);
    }
    return true;
  }

 private:
  std::ifstream file_;
  const executorch::runtime::DataLoader* loader_ = nullptr;
  std::int64_t size_ = -1;
};

enum class Checksum { matches, differs, absent };

// Since format version 2, a program ends with these 12 letters and the CRC of all that precedes it.
inline Checksum check_program(Source& source) {
  struct {
    char magic[12];
    std::uint32_t crc;
  } trailer{};
  if (!source.read(source.size() - 16, &trailer, 16) ||
      std::memcmp(trailer.magic, "multientry32", 12) != 0) {
    return Checksum::absent;
  }
  std::uint32_t crc = 0;
  const bool matches = source.add_to(crc, 0, source.size() - 4) && crc == trailer.crc;
  return matches ? Checksum::matches : Checksum::differs;
}
