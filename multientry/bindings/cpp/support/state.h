// One session's state, by block for the runtime and by buffer name for the app.

// Copies of buffers, by name.
using Snapshot = std::map<std::string, TensorPtr>;

inline Status half_written() {
  return {Error::InvalidState, "An earlier call failed, and left the state half written. "
                               "Call reset_state, or restore a snapshot."};
}

class State {
 public:
  explicit State(const Interface& expected) : interface_(&expected) {}

  Status place(const Runtime& runtime) {
    for (const Block& block : interface_->blocks) {
      blocks_.push_back(interface_->caller_state
                            ? zeros(block.dtype, block.shape)
                            : tensor_on(runtime.shared_block(block), block.dtype, block.shape));
      if (!blocks_.back()) return out_of_memory();
    }
    return {};
  }

  const Tensor& block(std::size_t index) const { return *blocks_[index]; }

  // The last block is the marker, which a method changes for as long as it is writing state.
  bool is_whole() const { return marker() == whole; }
  void mark_half_written() { marker() = 0x68616C66; }

  // Nothing has written to this state yet.
  void copy_from(const State& other) {
    for (std::size_t index = 0; index < blocks_.size(); ++index) {
      copy_into_zeros(view_of(block(index)), view_of(other.block(index)));
    }
  }

  Status get(std::string_view name, TensorPtr& value) const {
    const Buffer* buffer = find(name);
    if (buffer == nullptr) return unknown(name);
    if (!is_whole()) return half_written();
    value = clone(view(*buffer));
    return value ? Status{} : out_of_memory();
  }

  Status set(std::string_view name, TensorRef value) {
    if (!is_whole()) return half_written();
    View given{};
    const Status status = check(name, value, given);
    return status.ok() ? write({{find(name), given}}) : status;
  }

  Status snapshot(Snapshot& values) const {
    if (!is_whole()) return half_written();
    for (const auto& [name, buffer] : views()) {
      const TensorPtr& value = values[std::string(name)] = zeros(buffer.dtype, buffer.shape);
      if (!value) return out_of_memory();
      copy_into_zeros(view_of(*value), buffer);
    }
    return {};
  }

  std::vector<std::pair<std::string_view, View>> views() const {
    std::vector<std::pair<std::string_view, View>> found;
    for (const Buffer& buffer : interface_->buffers) found.emplace_back(buffer.name, view(buffer));
    return found;
  }

  Status check(std::string_view name, ScalarType dtype, const Integers& shape) const {
    const Buffer* buffer = find(name);
    if (buffer == nullptr) return unknown(name);
    const bool fits = dtype == interface_->blocks[buffer->block].dtype && shape == buffer->shape;
    return fits ? Status{} : unfit(*buffer, describe(dtype, shape));
  }

  // It writes nothing unless all of the snapshot fits.
  Status restore(const Snapshot& values) {
    for (const auto& [name, value] : values) {
      View given{};
      if (Status status = check(name, value, given); !status.ok()) return status;
    }
    std::vector<Write> writes;
    for (const Buffer& buffer : interface_->buffers) {
      const auto value = values.find(std::string(buffer.name));
      if (value == values.end()) {
        return {Error::InvalidArgument, "The snapshot lacks " + std::string(buffer.name) +
                                            ". Use a snapshot of this program, or set_state."};
      }
      writes.emplace_back(&buffer, view_of(*value->second));
    }
    const Status status = write(writes);
    if (status.ok()) marker() = whole;
    return status;
  }

 private:
  static constexpr std::int32_t whole = 0x6D656E74;
  std::int32_t& marker() const { return *blocks_.back()->mutable_data_ptr<std::int32_t>(); }

  using Write = std::pair<const Buffer*, View>;

  // Writes that may land on each other are first tried on a spare block.
  Status write(const std::vector<Write>& writes) {
    std::map<std::size_t, std::vector<Write>> by_block;
    for (const Write& each : writes) by_block[each.first->block].push_back(each);
    for (const auto& [index, group] : by_block) {
      if (group.size() == 1 && !view(*group[0].first).overlaps_itself()) continue;
      const TensorPtr spare = clone(view_of(block(index)));
      if (!spare) return out_of_memory();
      for (const auto& [buffer, value] : group) copy(view(*buffer, *spare), value);
      for (const auto& [buffer, value] : group) {
        const TensorPtr wanted = clone(value), got = clone(view(*buffer, *spare));
        if (!wanted || !got) return out_of_memory();
        if (same_bytes(*wanted, *got)) continue;
        return {Error::InvalidArgument,
                std::string(buffer->name) + " shares memory with itself or another buffer, and "
                                            "got other values for it. Make them agree."};
      }
    }
    for (const auto& [buffer, value] : writes) copy(view(*buffer), value);
    return {};
  }

  const Buffer* find(std::string_view name) const {
    for (const Buffer& buffer : interface_->buffers) {
      if (name == buffer.name) return &buffer;
    }
    return nullptr;
  }

  static Status unknown(std::string_view name) {
    return {Error::NotFound,
            "There is no buffer named " + std::string(name) + ". The header lists them."};
  }

  Status unfit(const Buffer& buffer, const std::string& given) const {
    const std::string wanted = describe(interface_->blocks[buffer.block].dtype, buffer.shape);
    return {Error::InvalidArgument,
            "The buffer " + std::string(buffer.name) + " got " + given + ". Pass " + wanted + "."};
  }

  Status check(std::string_view name, TensorRef value, View& given) const {
    if (!value.read(given)) return find(name) ? unfit(*find(name), "no tensor") : unknown(name);
    const Status status = check(name, given.dtype, given.shape);
    if (!status.ok() || name != "multientry_form") return status;
    std::int64_t form = 0;
    std::memcpy(&form, given.data, sizeof form);
    if (std::count(interface_->forms.begin(), interface_->forms.end(), form) > 0) return {};
    return {Error::InvalidArgument,
            "No method of this program gives its Python attributes the form " +
                std::to_string(form) + ". Use a snapshot of this program."};
  }

  View view(const Buffer& buffer) const { return view(buffer, block(buffer.block)); }

  static View view(const Buffer& buffer, const Tensor& memory) {
    const View whole = view_of(memory);
    return {whole.data + buffer.start * whole.item_size(), whole.dtype, buffer.shape,
            buffer.strides};
  }

  const Interface* interface_;
  std::vector<TensorPtr> blocks_;
};
