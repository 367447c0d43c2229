// Calling methods on one state. Once a method has run with these shapes, nothing here allocates.

// The flat results of a call, by their places. They last until that method's next call.
struct Outputs {
  Error error;
  const EValue* values;

  Tensor tensor(std::size_t place) const { return values[place].toTensor(); }
  std::int64_t integer(std::size_t place) const { return values[place].toInt(); }
  double real(std::size_t place) const { return values[place].toDouble(); }
  bool flag(std::size_t place) const { return values[place].toBool(); }
  std::string text(std::size_t place) const { return std::string(values[place].toString()); }
};

class Caller {
 public:
  Caller(const Interface& expected, std::shared_ptr<Runtime> runtime)
      : interface_(&expected),
        runtime_(std::move(runtime)),
        state_(expected),
        workspaces_(expected.methods.size()) {}

  const Interface& expected() const { return *interface_; }
  const std::shared_ptr<Runtime>& runtime() const { return runtime_; }
  State& state() { return state_; }
  const EValue* outputs(std::size_t index) const { return workspaces_[index].outputs.data(); }

  // `into` is null, or has the caller's memory for each tensor among the results.
  Status call(std::size_t index, const TensorRef* arguments, const Memory* into) {
    const Method& method = interface_->methods[index];
    Workspace& space = workspaces_[index];
    if (Status status = accept(method, space, arguments); !status.ok()) return status;
    if (Status status = check_room(method, space, into); !status.ok()) return status;
    if (!make_dense(method, space)) return out_of_memory();

    const std::lock_guard<std::mutex> turn(runtime_->mutex());
    File& file = *runtime_->file();
    if (file.is_mapped() && file.is_overwritten()) return overwritten();
    executorch::runtime::Method& loaded = runtime_->method(index);
    const Error error = execute(method, space, loaded);
    if (error != Error::Ok) return explain(method.name, error);
    if (file.is_mapped() && file.is_overwritten()) {
      state_.mark_half_written();
      return overwritten();
    }
    for (std::size_t place = 0; place < space.given.size(); ++place) {
      const View& passed = space.passed[place];
      if (method.inputs[place].mutated && passed.data != space.given[place].data) {
        copy(space.given[place], passed);
      }
    }
    return keep_results(space, loaded, into);
  }

 private:
  struct KeptResult {
    Reserve reserve;
    InlineTensor tensor;
  };

  // What one method keeps from call to call. `passed` are the arguments as the runtime gets them.
  struct Workspace {
    std::vector<View> given, passed;
    std::vector<Reserve> stand_ins;
    std::vector<std::int64_t> dimensions;
    std::vector<KeptResult> results;
    std::vector<EValue> outputs;
  };

  static Status accept(const Method& method, Workspace& space, const TensorRef* arguments) {
    space.given.resize(method.inputs.size());
    for (std::size_t place = 0; place < space.given.size(); ++place) {
      if (arguments[place].read(space.given[place])) continue;
      const Input& input = method.inputs[place];
      return {Error::InvalidArgument, std::string(method.name) + " got no tensor for " +
                                          input.name + ". Pass " + input.shown + "."};
    }
    std::string why = objection(method, space.given, space.dimensions);
    return why.empty() ? Status{} : Status{Error::InvalidArgument, std::move(why)};
  }

  // A result's size may be known only once state is written, so there must be room for the largest.
  static Status check_room(const Method& method, const Workspace& space, const Memory* into) {
    for (std::size_t place = 0; into != nullptr && place < method.results.size(); ++place) {
      const std::size_t needed = method.results[place];
      const auto refusal = [&](const std::string& cause) {
        return Status{Error::InvalidArgument, "The memory for result " + std::to_string(place) +
                                                  " of " + method.name + " " + cause};
      };
      if (into[place].nbytes < needed || (needed > 0 && into[place].data == nullptr)) {
        return refusal("is too small. Pass " + std::to_string(needed) + " bytes.");
      }
      const View memory = into[place].view();
      bool is_taken = false;
      for (std::size_t other = 0; other < place; ++other) {
        is_taken |= memory.overlaps(into[other].view());
      }
      for (std::size_t input = 0; input < space.given.size(); ++input) {
        is_taken |= method.inputs[input].mutated && memory.overlaps(space.given[input]);
      }
      if (is_taken) return refusal("is also written for another purpose. Pass memory of its own.");
    }
    return {};
  }

  // The runtime ignores strides. And an argument that it writes to cannot stay in the memory that
  // this call's results are about to fill.
  static bool make_dense(const Method& method, Workspace& space) {
    space.passed = space.given;
    space.stand_ins.resize(space.given.size());
    for (std::size_t place = 0; place < space.given.size(); ++place) {
      const View& given = space.given[place];
      const auto holds_it = [&](const KeptResult& kept) {
        return given.overlaps(kept.reserve.memory().view());
      };
      const bool is_displaced = method.inputs[place].mutated &&
                                std::any_of(space.results.begin(), space.results.end(), holds_it);
      if (given.dense() && !is_displaced) continue;
      Reserve& stand_in = space.stand_ins[place];
      if (!stand_in.make_room(size_in_bytes(given.dtype, given.shape))) return false;
      space.passed[place] = dense_view(stand_in.memory().data, given.dtype, given.shape);
      copy(space.passed[place], given);
    }
    return true;
  }

  Error execute(const Method& method, const Workspace& space, executorch::runtime::Method& loaded) {
    std::size_t place = 0;
    for (const View& argument : space.passed) {
      InlineTensor tensor;
      const Error error = loaded.set_input(tensor.point_at(argument), place++);
      if (error != Error::Ok) return error;
    }
    for (std::size_t block : method.blocks) {
      const Error error = loaded.set_input(state_.block(block), place++);
      if (error != Error::Ok) return error;
    }
    return loaded.execute();
  }

  // An output lies in scratch, in state or in the file. Any call may overwrite the first two,
  // and copying in an argument may overwrite the next one before it is read.
  Status keep_results(Workspace& space, executorch::runtime::Method& loaded, const Memory* into) {
    if (space.outputs.size() != loaded.outputs_size()) {
      space.outputs.resize(loaded.outputs_size());
      space.results = std::vector<KeptResult>(loaded.outputs_size());
    }
    for (std::size_t place = 0; place < space.outputs.size(); ++place) {
      EValue& value = space.outputs[place] = loaded.get_output(place);
      if (!value.isTensor()) continue;
      KeptResult& kept = space.results[place];
      const Tensor& output = value.toTensor();
      if (into == nullptr && !kept.reserve.make_room(output.nbytes())) {
        // The state has moved on, and the caller cannot have the result.
        state_.mark_half_written();
        return out_of_memory();
      }
      View result = view_of(output);
      result.data = static_cast<std::uint8_t*>((into ? *into++ : kept.reserve.memory()).data);
      if (!result.empty()) std::memcpy(result.data, output.const_data_ptr(), output.nbytes());
      value = kept.tensor.point_at(result);
    }
    return {};
  }

  Status explain(const std::string& name, Error error) {
    if (error == Error::InvalidState && !state_.is_whole()) return half_written();
    const std::string* check = runtime_->failed_check(name.c_str());
    // Before format version 3, methods did not keep the marker.
    const bool is_unchanged = state_.is_whole() && (check || runtime_->file()->version() >= 3);
    const std::string effect =
        is_unchanged ? ", and wrote nothing" : ", and left the state half written";
    const std::string remedy = is_unchanged ? "" : "\nCall reset_state, or restore a snapshot.";
    if (check != nullptr) {
      return {error, name + " refused the call" + effect + ": " + *check + remedy};
    }
    const char* cause = error == Error::InvalidProgram
                            ? " ran for ten million instructions, at which ExecuTorch ends a call"
                            : " failed in the runtime";
    return {error, name + cause + effect + "." + remedy};
  }

  const Interface* interface_;
  std::shared_ptr<Runtime> runtime_;
  State state_;
  std::vector<Workspace> workspaces_;
};
