// One session's state, by block for the runtime and by buffer name for the app.

// Copies of buffers, by name.
using Snapshot = std::map<std::string, TensorPtr>;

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

  // Nothing has written to this state yet.
  void copy_from(const State& other) {
    for (std::size_t index = 0; index < blocks_.size(); ++index) {
      copy_into_zeros(view_of(block(index)), view_of(other.block(index)));
    }
  }

  Status get(std::string_view name, TensorPtr& value) const {
    const Buffer* buffer = find(name);
    if (buffer == nullptr) return unknown(name);
    value = clone(view(*buffer));
    return value ? Status{} : out_of_memory();
  }

  Status set(std::string_view name, TensorRef value) {
    const Status status = check(name, value);
    return status.ok() ? write({{find(name), view_of(*value.get())}}) : status;
  }

  Status snapshot(Snapshot& values) const {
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

  // The digest of the form that the state is in, or nothing if it has only one.
  std::string form() const {
    const Buffer* buffer = find(form_buffer);
    return buffer == nullptr ? std::string() : form_of(view(*buffer));
  }

  // Another export of the model may have found the forms in another order.
  Status renumber_form(const std::string& digest, Snapshot& values) const {
    const auto value = values.find(form_buffer);
    if (digest.empty() || value == values.end()) return {};
    if (Status status = check(form_buffer, value->second); !status.ok()) return status;
    const View number = view_of(*value->second);
    if (form_of(number) == digest) return {};
    for (const auto& [ours, known] : interface_->forms) {
      if (known != digest) continue;
      std::memcpy(number.data, &ours, (std::min)(number.item_size(), sizeof ours));
      return {};
    }
    return {Error::InvalidArgument,
            "The snapshot's Python attributes are in a form that no method of this program gives "
            "them. Use a snapshot of this program."};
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
      if (Status status = check(name, value); !status.ok()) return status;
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
    return write(writes);
  }

 private:
  using Write = std::pair<const Buffer*, View>;

  static constexpr const char* form_buffer = "multientry_form";

  std::string form_of(const View& number) const {
    std::int64_t value = 0;
    std::memcpy(&value, number.data, (std::min)(number.item_size(), sizeof value));
    const auto found = interface_->forms.find(value);
    return found == interface_->forms.end() ? std::string() : found->second;
  }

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

  Status check(std::string_view name, TensorRef value) const {
    if (value.get() == nullptr) return find(name) ? unfit(*find(name), "no tensor") : unknown(name);
    const View given = view_of(*value.get());
    return check(name, given.dtype, given.shape);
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
