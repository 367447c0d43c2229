// What every generated class has, beside the file's own methods.

template <typename Generated>
class Session {
 public:
  using Error = executorch::runtime::Error;
  template <typename T>
  using Result = executorch::runtime::Result<T>;
  using Tensor = executorch::aten::Tensor;
  using TensorPtr = executorch::extension::TensorPtr;
  using TensorRef = support::TensorRef;
  using Snapshot = support::Snapshot;

  // Loads every method over shared arenas, and sets the state to its initial values. It refuses
  // a damaged file, or one with other signatures than this header's. ExecuTorch's log says why.
  static Result<Generated> load(const std::string& path,
                                Module::LoadMode mode = Module::LoadMode::Mmap) {
    return multientry_load(std::make_shared<File>(path, mode));
  }

  // The same, for a program in memory or among an app's assets.
  static Result<Generated> load(std::unique_ptr<executorch::runtime::DataLoader> loader) {
    if (!loader) return Error::InvalidArgument;
    return multientry_load(std::make_shared<File>(std::move(loader)));
  }

  // Sets how many threads ExecuTorch computes with, for the whole process. While a session of any
  // generated class is loaded, it returns InvalidState and changes nothing.
  static Error set_num_threads(int count) { return resize_pool(count); }

  // A second session that starts from this one's state, over the same weights. With caller state
  // it costs only the filled part of the state. With shared state it also has its own scratch and
  // loaded methods.
  Result<Generated> fork() {
    if (!multientry_caller_->state().is_whole()) return multientry_report(half_written());
    Generated other;
    Session& twin = other;
    const auto& runtime = multientry_caller_->runtime();
    Status status = multientry_caller_->expected().caller_state
                        ? twin.multientry_attach(runtime)
                        : twin.multientry_open(runtime->file());
    if (!status.ok()) return multientry_report(std::move(status));
    twin.multientry_caller_->state().copy_from(multientry_caller_->state());
    return Result<Generated>(std::move(other));
  }

  // Sets all state to its initial values.
  Error reset_state() { return multientry_call(0, {}).error; }

  // A copy of one buffer, which the caller owns.
  Result<TensorPtr> get_state(std::string_view name) {
    TensorPtr value;
    const Error error = multientry_report(multientry_caller_->state().get(name, value));
    return error == Error::Ok ? Result<TensorPtr>(std::move(value)) : Result<TensorPtr>(error);
  }

  // Copies a tensor of the buffer's dtype and shape into it.
  Error set_state(std::string_view name, TensorRef value) {
    return multientry_report(multientry_caller_->state().set(name, value));
  }

  // A copy of every buffer, which the caller owns.
  Result<Snapshot> snapshot() {
    Snapshot values;
    const Error error = multientry_report(multientry_caller_->state().snapshot(values));
    return error == Error::Ok ? Result<Snapshot>(std::move(values)) : Result<Snapshot>(error);
  }

  // Saves the state to a file, which `restore` reads here or in Python.
  Error snapshot(const std::string& path) {
    const std::string weights = multientry_caller_->runtime()->file()->weights();
    return multientry_report(write_snapshot(path, multientry_caller_->state(), weights));
  }

  // Copies every buffer back in. If the snapshot does not fit, nothing changes.
  Error restore(const Snapshot& values) {
    return multientry_report(multientry_caller_->state().restore(values));
  }

  // The same, from a file that was saved here or in Python. State that other weights made may
  // mean something else, so it is refused unless you allow it.
  Error restore(const std::string& path, bool allow_other_weights = false) {
    Snapshot values;
    std::string weights;
    Status status = SnapshotReader(path).read(multientry_caller_->state(), values, weights);
    const bool same_weights = weights == multientry_caller_->runtime()->file()->weights();
    if (status.ok() && !allow_other_weights && !same_weights) {
      status = {Error::InvalidExternalData,
                path + " was made with other weights. Save it again from this program, or pass "
                       "allow_other_weights."};
    }
    return status.ok() ? restore(values) : multientry_report(std::move(status));
  }

  // The cause and the remedy of this session's latest failure.
  const std::string& last_error() const { return multientry_error_; }

 protected:
  // These names have a prefix that no method of a file can have.
  Session() = default;

  Outputs multientry_call(std::size_t method, std::initializer_list<TensorRef> arguments,
                          const Memory* into = nullptr) {
    const Error error = multientry_report(multientry_caller_->call(method, arguments.begin(), into));
    return {error, multientry_caller_->outputs(method)};
  }

  // Why this thread's latest `load` failed.
  static std::string& multientry_load_error() {
    thread_local std::string text;
    return text;
  }

  Error multientry_report(Status status) {
    if (status.ok()) return Error::Ok;
    multientry_error_ = std::move(status.message);
    ET_LOG(Error, "%s", multientry_error_.c_str());
    return status.error;
  }

 private:
  static Result<Generated> multientry_load(std::shared_ptr<File> file) {
    Generated loaded;
    Session& session = loaded;
    Status status = file->open();
    if (status.ok()) status = session.multientry_open(std::move(file));
    Error error = session.multientry_report(std::move(status));
    if (error == Error::Ok) error = session.reset_state();
    if (error == Error::Ok) {
      const Outputs ready = session.multientry_call(1, {});
      if (ready.error == Error::Ok && ready.flag(0)) return Result<Generated>(std::move(loaded));
      error = session.multientry_report(
          {Error::InvalidState, "The file's methods do not share their state. Export it again."});
    }
    multientry_load_error() = session.last_error();
    return error;
  }

  Status multientry_open(std::shared_ptr<File> file) {
    auto runtime = std::make_shared<Runtime>(std::move(file));
    const Status status = runtime->load(Generated::multientry_interface());
    return status.ok() ? multientry_attach(runtime) : status;
  }

  Status multientry_attach(const std::shared_ptr<Runtime>& runtime) {
    multientry_caller_ = std::make_unique<Caller>(Generated::multientry_interface(), runtime);
    return multientry_caller_->state().place(*runtime);
  }

  std::unique_ptr<Caller> multientry_caller_;
  std::string multientry_error_;
};
