// The filled part of a buffer. Each element past it, in any dimension, equals the last element.

inline const std::uint8_t* last_element(const View& view) {
  std::int64_t offset = 0;
  for (std::size_t dim = 0; dim < view.shape.size(); ++dim) {
    offset += (view.shape[dim] - 1) * view.strides[dim];
  }
  return view.data + offset * static_cast<std::int64_t>(view.item_size());
}

// Grows `sizes` to hold each element at `data` that differs from `last`, and says if one does.
inline bool cover(const View& view, const std::uint8_t* data, std::size_t dim,
                  const std::uint8_t* last, Integers& sizes) {
  const std::size_t item = view.item_size(), rank = view.shape.size();
  if (view.dense(dim) && std::memcmp(data, last, item) == 0) {
    std::size_t size = item;
    for (std::size_t inner = dim; inner < rank; ++inner) size *= view.shape[inner];
    if (std::memcmp(data, data + item, size - item) == 0) return false;
  }
  if (dim == rank) return true;
  bool found = false;
  for (std::int64_t row = view.shape[dim]; row-- > 0 && !(found && dim + 1 == rank);) {
    const std::int64_t offset = row * view.strides[dim] * static_cast<std::int64_t>(item);
    if (!cover(view, data + offset, dim + 1, last, sizes)) continue;
    sizes[dim] = (std::max)(sizes[dim], row + 1);
    found = true;
  }
  return found;
}

// The start of a view, with these sizes.
inline View corner(View view, Integers sizes) {
  view.shape = std::move(sizes);
  return view;
}

// As in Python, a buffer stays whole unless trimming saves more than 1,024 bytes.
inline View trim(const View& view) {
  const std::size_t whole = size_in_bytes(view.dtype, view.shape);
  if (whole <= 1024) return view;
  Integers sizes(view.shape.size());
  cover(view, view.data, 0, last_element(view), sizes);
  return whole - size_in_bytes(view.dtype, sizes) > 1024 ? corner(view, sizes) : view;
}

inline bool is_zero(const std::uint8_t* data, std::size_t size) {
  return std::all_of(data, data + size, [](std::uint8_t byte) { return byte == 0; });
}

// Copies into memory from `allocate`. The pages that stay zero are not written, and so cost nothing.
inline void copy_into_zeros(const View& to, const View& from) {
  const bool ends_in_zero = !from.empty() && is_zero(last_element(from), from.item_size());
  const View part = ends_in_zero ? trim(from) : from;
  copy(corner(to, part.shape), part);
}
