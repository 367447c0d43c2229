// Tensors of any strides, and memory to hold them.

using executorch::aten::Tensor;
using executorch::extension::TensorPtr;
using executorch::runtime::Error;
using executorch::runtime::EValue;
using executorch::runtime::Result;

// Sizes or strides, without the heap. It has room for one more than the highest rank, so a list
// that was cut short never equals a true shape.
class Integers {
 public:
  static constexpr std::size_t capacity = 17;

  Integers() = default;
  explicit Integers(std::size_t count) : size_((std::min)(count, capacity)) {}
  Integers(std::initializer_list<std::int64_t> items) : Integers(items.begin(), items.end()) {}
  template <typename Number>
  Integers(const Number* first, const Number* end) {
    while (first != end) push_back(*first++);
  }

  std::size_t size() const { return size_; }
  const std::int64_t* begin() const { return items_; }
  const std::int64_t* end() const { return items_ + size_; }
  std::int64_t operator[](std::size_t index) const { return items_[index]; }
  std::int64_t& operator[](std::size_t index) { return items_[index]; }
  void push_back(std::int64_t item) {
    if (size_ < capacity) items_[size_++] = item;
  }
  void pop_back() { --size_; }

  bool operator==(const Integers& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }
  bool operator!=(const Integers& other) const { return !(*this == other); }

 private:
  std::int64_t items_[capacity] = {};
  std::size_t size_ = 0;
};

using Bytes = std::shared_ptr<std::uint8_t>;

// Zeroed memory, or null. XNNPACK may read 16 bytes past the end of a tensor.
inline Bytes allocate(std::size_t size) {
  if (size > SIZE_MAX - 16) return nullptr;
  size += 16;
#if __has_include(<sys/mman.h>)
  // New pages take no memory until they are written, while calloc may hand out used ones.
  if (size >= 65536) {
    void* pages = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (pages == MAP_FAILED) return nullptr;
    return Bytes(static_cast<std::uint8_t*>(pages), [size](void* owned) { ::munmap(owned, size); });
  }
#endif
  void* memory = std::calloc(size, 1);
  return Bytes(static_cast<std::uint8_t*>(memory), [](void* owned) { std::free(owned); });
}

inline std::size_t size_in_bytes(ScalarType dtype, const Integers& shape) {
  std::size_t size = executorch::runtime::elementSize(dtype);
  for (std::int64_t length : shape) size *= static_cast<std::size_t>(length);
  return size;
}

// A dense tensor on `memory`, which it keeps alive. Null if `memory` is.
inline TensorPtr tensor_on(Bytes memory, ScalarType dtype, const Integers& shape) {
  if (!memory) return nullptr;
  std::vector<executorch::aten::SizesType> sizes;
  for (std::int64_t length : shape) {
    sizes.push_back(static_cast<executorch::aten::SizesType>(length));
  }
  return executorch::extension::for_blob(static_cast<void*>(memory.get()), std::move(sizes), dtype)
      .deleter([memory](void*) {})
      .make_tensor_ptr();
}

inline TensorPtr zeros(ScalarType dtype, const Integers& shape) {
  return tensor_on(allocate(size_in_bytes(dtype, shape)), dtype, shape);
}

// Where a tensor's elements are. Strides count elements.
struct View {
  std::uint8_t* data;
  ScalarType dtype;
  Integers shape;
  Integers strides;

  std::size_t item_size() const { return executorch::runtime::elementSize(dtype); }
  bool empty() const { return std::find(shape.begin(), shape.end(), 0) != shape.end(); }

  // Whether the dimensions from `first` on are one run of bytes.
  bool dense(std::size_t first = 0) const {
    std::int64_t run = 1;
    for (std::size_t dim = shape.size(); dim-- > first; run *= shape[dim]) {
      if (shape[dim] != 1 && strides[dim] != run) return false;
    }
    return true;
  }

  // The lowest address and the one past the highest.
  std::pair<std::uintptr_t, std::uintptr_t> extent() const {
    std::uintptr_t low = reinterpret_cast<std::uintptr_t>(data), high = low + item_size();
    for (std::size_t dim = 0; dim < shape.size(); ++dim) {
      std::int64_t reach = (shape[dim] - 1) * strides[dim] * static_cast<std::int64_t>(item_size());
      (reach < 0 ? low : high) += static_cast<std::uintptr_t>(reach);
    }
    return {low, high};
  }

  bool overlaps(const View& other) const {
    if (empty() || other.empty()) return false;
    const auto mine = extent(), theirs = other.extent();
    return mine.first < theirs.second && theirs.first < mine.second;
  }

  // Whether two elements may lie at one address, as those of an expanded tensor do.
  bool overlaps_itself() const {
    for (std::size_t dim = 0; dim < shape.size(); ++dim) {
      // How far the dimensions with no longer stride reach.
      std::int64_t reach = 0;
      for (std::size_t other = 0; other < shape.size(); ++other) {
        const std::int64_t stride = std::abs(strides[other]);
        if (other != dim && stride <= std::abs(strides[dim])) reach += stride * (shape[other] - 1);
      }
      if (shape[dim] > 1 && std::abs(strides[dim]) <= reach) return !empty();
    }
    return false;
  }
};

inline View dense_view(void* data, ScalarType dtype, const Integers& shape) {
  View view{static_cast<std::uint8_t*>(data), dtype, shape, Integers(shape.size())};
  // The shape may be a caller's, and not yet checked.
  std::uint64_t run = 1;
  for (std::size_t dim = shape.size(); dim-- > 0; run *= static_cast<std::uint64_t>(shape[dim])) {
    view.strides[dim] = static_cast<std::int64_t>(run);
  }
  return view;
}

inline View view_of(const Tensor& tensor) {
  View view{static_cast<std::uint8_t*>(tensor.mutable_data_ptr()), tensor.scalar_type(),
            Integers(tensor.sizes().begin(), tensor.sizes().end()), {}};
  if (tensor.strides().data() != nullptr) {
    view.strides = Integers(tensor.strides().begin(), tensor.strides().end());
    return view;
  }
  // A TensorImpl that was built by hand may have a dim order alone, or neither.
  const auto* order = tensor.dim_order().data();
  view.strides = Integers(view.shape.size());
  std::int64_t run = 1;
  for (std::size_t place = view.shape.size(); place-- > 0;) {
    const std::size_t dim = order != nullptr ? order[place] % Integers::capacity : place;
    view.strides[dim] = run;
    run *= view.shape[dim];
  }
  return view;
}

inline void copy_rows(const View& to, std::uint8_t* target, const View& from,
                      const std::uint8_t* source, std::size_t dim) {
  const auto item = static_cast<std::int64_t>(to.item_size());
  if (to.dense(dim) && from.dense(dim)) {
    std::int64_t size = item;
    for (; dim < to.shape.size(); ++dim) size *= to.shape[dim];
    std::memcpy(target, source, static_cast<std::size_t>(size));
    return;
  }
  for (std::int64_t row = 0; row < to.shape[dim]; ++row) {
    copy_rows(to, target + row * to.strides[dim] * item, from,
              source + row * from.strides[dim] * item, dim + 1);
  }
}

// The two have one dtype and shape, and do not overlap.
inline void copy(const View& to, const View& from) {
  if (!to.empty()) copy_rows(to, to.data, from, from.data, 0);
}

// A dense copy, or null if there is no memory for it.
inline TensorPtr clone(const View& view) {
  TensorPtr dense = zeros(view.dtype, view.shape);
  if (dense) copy(view_of(*dense), view);
  return dense;
}

inline bool same_bytes(const Tensor& first, const Tensor& second) {
  return std::memcmp(first.const_data_ptr(), second.const_data_ptr(), first.nbytes()) == 0;
}

inline std::string describe(ScalarType dtype, const Integers& shape) {
  std::string text = dtype_name(dtype) + "[";
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    text += (dim == 0 ? "" : ", ") + std::to_string(shape[dim]);
  }
  return text + "]";
}
