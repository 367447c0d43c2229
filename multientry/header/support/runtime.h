// A file's methods, loaded over one set of arenas.

using executorch::extension::Module;

// An error and its explanation.
struct Status {
  Error error = Error::Ok;
  std::string message = {};

  bool ok() const { return error == Error::Ok; }
};

inline Status out_of_memory() {
  return {Error::MemoryAllocationFailed, "There is not enough memory. Free some, and try again."};
}

// With caller state, a session and its forks share one of these, and take turns through `mutex`.
class Runtime {
 public:
  // `file` only holds the program, so that several Runtimes can share its constants.
  explicit Runtime(std::shared_ptr<Module> file)
      : file_(std::move(file)), module_(file_->program()) {}

  const std::shared_ptr<Module>& file() const { return file_; }
  std::mutex& mutex() { return mutex_; }

  // Only format version 1 has no checksum, so in a later file it must have been damaged.
  bool needs_checksum() { return manifest()["version"].count() > 1; }

  Status load(const Interface& expected) {
    if (text_of("multientry_interface") != expected.digest) {
      return {Error::InvalidProgram,
              "The file has other methods or state than this header was made for. "
              "Run `multientry header` on it, and build again."};
    }
    std::vector<const char*> names = {"multientry_failed_check"};
    for (const Method& method : expected.methods) names.push_back(method.name);
    if (Status status = make_arenas(names); !status.ok()) return status;

    // Without the weight cache, each method packs its own copy of the weights. The option is
    // named by strings, so an app that lacks XNNPACK does not have to link it.
    executorch::runtime::BackendOptions<1> xnnpack;
    executorch::runtime::LoadBackendOptionsMap options;
    Error error = xnnpack.set_option("weight_cache_enabled", true);
    if (error == Error::Ok) error = options.set_options("XnnpackBackend", xnnpack.view());
    for (const char* name : names) {
      if (error == Error::Ok) error = module_.load_method(name, planned_.get(), nullptr, &options);
      if (error != Error::Ok) {
        return {error, std::string("Cannot load ") + name +
                           ". Link the kernels and backends that it uses, which ExecuTorch's "
                           "log names."};
      }
    }
    return {};
  }

  // The part of the state arena that holds a block, or null if it has no such part.
  Bytes shared_block(const Block& block) const {
    const std::size_t end = block.offset + size_in_bytes(block.dtype, block.shape);
    if (spans_.size() < 2 || end > spans_[1].size()) return nullptr;
    return Bytes(arenas_[1], arenas_[1].get() + block.offset);
  }

  Result<std::vector<EValue>> execute(const char* name, const std::vector<EValue>& inputs) {
    return module_.execute(name, inputs);
  }

  std::string weights() {
    const std::lock_guard<std::mutex> turn(mutex_);
    return manifest()["weights"].text;
  }

  // Why a method failed. Ask before any other method runs.
  std::string explain(const std::string& name) {
    for (const Json& method : manifest()["methods"].items) {
      const Json& checks = method["checks"];
      if (method["name"].text != name || checks.items.empty()) continue;
      const auto failed = module_.get("multientry_failed_check");
      if (!failed.ok() || !failed->isTensor()) break;
      const auto place = static_cast<std::size_t>(*failed->toTensor().const_data_ptr<int>());
      if (place == 0 || place > checks.items.size()) break;
      const Json& check = checks.at(place - 1);
      const std::string& line = check["line"].text;
      return name + " refused the call, and wrote nothing: " + check["message"].text +
             (line.empty() ? "" : "\n  at " + line);
    }
    return name + " failed in the runtime, and may have written part of the state. "
                  "Restore or reset it.";
  }

 private:
  // It is read from the file, as a header also serves a file with other weights and checks.
  const Json& manifest() {
    if (manifest_.items.empty()) manifest_ = JsonReader::read(text_of("multientry_manifest"));
    return manifest_;
  }

  std::string text_of(const char* name) const {
    Module once(file_->program());
    const auto text = once.get(name);
    return text.ok() && text->isString() ? std::string(text->toString()) : std::string();
  }

  // This is what Module's share_memory_arenas does, but Module does not say where its arenas are.
  Status make_arenas(const std::vector<const char*>& names) {
    std::vector<std::size_t> sizes;
    for (const char* name : names) {
      const auto meta = module_.method_meta(name);
      if (!meta.ok()) return {meta.error(), std::string("The file lacks ") + name + "."};
      sizes.resize((std::max)(sizes.size(), meta->num_memory_planned_buffers()));
      for (std::size_t arena = 0; arena < meta->num_memory_planned_buffers(); ++arena) {
        const auto size = meta->memory_planned_buffer_size(arena);
        if (!size.ok()) return {size.error(), "The file is damaged. Export it again."};
        sizes[arena] = (std::max)(sizes[arena], static_cast<std::size_t>(*size));
      }
    }
    for (std::size_t size : sizes) {
      if (!arenas_.emplace_back(allocate(size))) return out_of_memory();
      spans_.emplace_back(arenas_.back().get(), size);
    }
    planned_ = std::make_unique<executorch::runtime::HierarchicalAllocator>(
        executorch::runtime::Span<Span>(spans_.data(), spans_.size()));
    return {};
  }

  using Span = executorch::runtime::Span<std::uint8_t>;

  PoolUser pool_user_;
  std::shared_ptr<Module> file_;
  std::vector<Bytes> arenas_;
  std::vector<Span> spans_;
  std::unique_ptr<executorch::runtime::HierarchicalAllocator> planned_;
  Module module_;
  Json manifest_;
  std::mutex mutex_;
};

// No method of a damaged file may load: XNNPACK's cache would give its weights to intact files too.
inline Status open_program(const std::shared_ptr<Module>& file, Checksum checksum) {
  const Status damaged = {Error::InvalidProgram, "The file is damaged: it does not match its "
                                                 "checksum. Copy or export it again."};
  if (checksum == Checksum::differs) return damaged;
  using Verification = executorch::runtime::Program::Verification;
  const Error error = file->load(checksum == Checksum::matches ? Verification::Minimal
                                                               : Verification::InternalConsistency);
  if (error != Error::Ok) {
    return {error, "Cannot read the file. Check its path, and that it is a whole .pte."};
  }
  return checksum == Checksum::absent && Runtime(file).needs_checksum() ? damaged : Status{};
}
