// What a call borrows from its caller: arguments, and memory for results.

// A Tensor or a TensorPtr, borrowed for one call.
class TensorRef {
 public:
  TensorRef(const Tensor& tensor) : tensor_(&tensor) {}
  TensorRef(const TensorPtr& tensor) : tensor_(tensor.get()) {}
  TensorRef(const View& view) : view_(&view) {}

  // False if there is no tensor, or if it has elements and no memory.
  bool read(View& view) const {
    if (view_ == nullptr && (tensor_ == nullptr || tensor_->unsafeGetTensorImpl() == nullptr)) {
      return false;
    }
    view = view_ != nullptr ? *view_ : view_of(*tensor_);
    return view.data != nullptr || view.empty();
  }

 private:
  const Tensor* tensor_ = nullptr;
  const View* view_ = nullptr;
};

// A Python number travels as a tensor with no dimensions. A bool is an int64.
inline View number(const std::int64_t& value) {
  return dense_view(const_cast<std::int64_t*>(&value), ScalarType::Long, {});
}

inline View number(const double& value) {
  return dense_view(const_cast<double*>(&value), ScalarType::Double, {});
}

// The memory of a C array, a std::array, a std::vector or a span.
struct Memory {
  Memory(void* start, std::size_t count) : data(start), nbytes(count) {}
  template <typename Items, typename = decltype(std::data(std::declval<Items&>()))>
  Memory(Items&& items) : Memory(std::data(items), std::size(items) * sizeof *std::data(items)) {}

  View view() const { return dense_view(data, ScalarType::Byte, {static_cast<std::int64_t>(nbytes)}); }

  void* data;
  std::size_t nbytes;
};

// A dense tensor that takes nothing from the heap.
class InlineTensor {
 public:
  InlineTensor() = default;
  InlineTensor(const InlineTensor&) = delete;
  InlineTensor& operator=(const InlineTensor&) = delete;

  Tensor point_at(const View& view) {
    executorch::aten::StridesType run = 1;
    for (std::size_t dim = view.shape.size(); dim-- > 0;) {
      sizes_[dim] = static_cast<executorch::aten::SizesType>(view.shape[dim]);
      order_[dim] = static_cast<executorch::aten::DimOrderType>(dim);
      strides_[dim] = run;
      if (dim > 0 && !view.empty()) run *= sizes_[dim];
    }
    return Tensor(&impl_.emplace(view.dtype, view.shape.size(), sizes_, view.data, order_, strides_));
  }

 private:
  executorch::aten::SizesType sizes_[Integers::capacity];
  executorch::aten::DimOrderType order_[Integers::capacity];
  executorch::aten::StridesType strides_[Integers::capacity];
  std::optional<executorch::aten::TensorImpl> impl_;
};

// Memory that is kept from call to call, and only grows.
class Reserve {
 public:
  bool make_room(std::size_t nbytes) {
    if (memory_ && nbytes <= nbytes_) return true;
    Bytes larger = allocate(nbytes);
    if (!larger) return false;
    memory_ = std::move(larger);
    nbytes_ = nbytes;
    return true;
  }

  Memory memory() const { return {memory_.get(), nbytes_}; }

 private:
  Bytes memory_;
  std::size_t nbytes_ = 0;
};
