// Calling methods on one state.

class Caller {
 public:
  Caller(const Interface& expected, std::shared_ptr<Runtime> runtime)
      : interface_(&expected),
        runtime_(std::move(runtime)),
        state_(expected),
        results_(expected.methods.size()) {}

  const Interface& expected() const { return *interface_; }
  const std::shared_ptr<Runtime>& runtime() const { return runtime_; }
  State& state() { return state_; }

  // The tensors among the outputs last until this method's next call on this Caller.
  Status call(std::size_t index, const std::vector<TensorRef>& arguments,
              std::vector<EValue>& outputs) {
    const Method& method = interface_->methods[index];
    std::vector<View> views;
    std::vector<EValue> inputs;
    for (const TensorRef& argument : arguments) {
      if (argument.get() == nullptr) {
        return {Error::InvalidArgument, std::string(method.name) + " got no tensor for " +
                                            method.inputs[views.size()].name + ". Pass " +
                                            method.inputs[views.size()].shown + "."};
      }
      views.push_back(view_of(*argument.get()));
      inputs.emplace_back(*argument.get());
    }
    if (std::string why = objection(method, views); !why.empty()) {
      return {Error::InvalidArgument, std::move(why)};
    }

    // The runtime ignores strides. And an argument that it writes to cannot stay in the memory
    // that this call's results are about to fill.
    std::vector<TensorPtr> stand_ins(views.size());
    for (std::size_t place = 0; place < views.size(); ++place) {
      const bool displaced = method.inputs[place].mutated && is_result(index, views[place]);
      if (views[place].dense() && !displaced) continue;
      if (!(stand_ins[place] = clone(views[place]))) return out_of_memory();
      inputs[place] = *stand_ins[place];
    }
    for (std::size_t block : method.blocks) inputs.emplace_back(state_.block(block));

    const std::lock_guard<std::mutex> turn(runtime_->mutex());
    auto returned = runtime_->execute(method.name, inputs);
    if (!returned.ok()) return {returned.error(), runtime_->explain(method.name)};
    for (std::size_t place = 0; place < views.size(); ++place) {
      if (stand_ins[place] && method.inputs[place].mutated) {
        copy(views[place], view_of(*stand_ins[place]));
      }
    }
    outputs = std::move(*returned);
    return keep(outputs, results_[index]);
  }

 private:
  bool is_result(std::size_t index, const View& view) const {
    return std::any_of(results_[index].begin(), results_[index].end(), [&](const TensorPtr& kept) {
      return kept && view.overlaps(view_of(*kept));
    });
  }

  // An output lies in scratch, in state or in the file. Any call may overwrite the first two,
  // and copying in an argument may overwrite the next one before it is read.
  static Status keep(std::vector<EValue>& outputs, std::vector<TensorPtr>& kept) {
    kept.resize(outputs.size());
    for (std::size_t place = 0; place < outputs.size(); ++place) {
      if (!outputs[place].isTensor()) continue;
      const View output = view_of(outputs[place].toTensor());
      if (kept[place] && view_of(*kept[place]).shape == output.shape) {
        copy(view_of(*kept[place]), output);
      } else if (!(kept[place] = clone(output))) {
        return out_of_memory();
      }
      outputs[place] = *kept[place];
    }
    return {};
  }

  const Interface* interface_;
  std::shared_ptr<Runtime> runtime_;
  State state_;
  std::vector<std::vector<TensorPtr>> results_;
};

// Each `take` reads one field of a result, and moves past the outputs that it used.
template <typename T>
struct As {};

inline Tensor take(As<Tensor>, EValue*& next) { return next++->toTensor(); }
inline std::int64_t take(As<std::int64_t>, EValue*& next) { return next++->toInt(); }
inline double take(As<double>, EValue*& next) { return next++->toDouble(); }
inline bool take(As<bool>, EValue*& next) { return next++->toBool(); }
inline std::string take(As<std::string>, EValue*& next) { return std::string(next++->toString()); }

template <typename T, std::size_t... Places>
std::array<T, sizeof...(Places)> take_each(std::index_sequence<Places...>,
                                           [[maybe_unused]] EValue*& next) {
  return {{(static_cast<void>(Places), take(As<T>{}, next))...}};
}

template <typename T, std::size_t Count>
std::array<T, Count> take(As<std::array<T, Count>>, EValue*& next) {
  return take_each<T>(std::make_index_sequence<Count>{}, next);
}
