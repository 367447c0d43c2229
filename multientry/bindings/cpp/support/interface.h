// What the header knows of the file, and the checks that follow from it.

// A dynamic size is `scale * d + shift`, for one `d` that all sizes of its `dimension` share.
// Dimensions are numbered in the order in which a method's inputs first have them.
struct Size {
  std::int64_t minimum;
  std::int64_t maximum;
  int dimension = -1;
  std::int64_t scale = 1;
  std::int64_t shift = 0;
};

struct Input {
  const char* name;
  const char* shown;
  ScalarType dtype;
  std::vector<Size> shape;
  bool mutated;
};

struct Method {
  const char* name;
  std::vector<Input> inputs;
  // With caller state, the blocks that follow the inputs.
  std::vector<std::size_t> blocks;
  // The most bytes that each tensor among the results can have.
  std::vector<std::size_t> results;
};

struct Block {
  ScalarType dtype;
  Integers shape;
  std::size_t offset;
};

struct Buffer {
  std::string_view name;
  std::size_t block;
  Integers shape;
  Integers strides;
  std::size_t start;
};

struct Interface {
  const char* digest;
  bool caller_state;
  std::vector<Block> blocks;
  std::vector<Buffer> buffers;
  // The first two are reset_state and multientry_ready.
  std::vector<Method> methods;
  // The numbers that the buffer multientry_form may hold.
  std::vector<std::int64_t> forms;
};

// `dimensions` holds the dynamic dimensions that earlier arguments settled.
inline bool fits(const Input& input, const View& given, std::vector<std::int64_t>& dimensions) {
  if (given.dtype != input.dtype || given.shape.size() != input.shape.size()) return false;
  for (std::size_t dim = 0; dim < input.shape.size(); ++dim) {
    const Size& size = input.shape[dim];
    const std::int64_t length = given.shape[dim];
    if (length < size.minimum || length > size.maximum) return false;
    if (size.dimension < 0) continue;
    const auto dimension = static_cast<std::size_t>(size.dimension);
    if (dimension == dimensions.size()) dimensions.push_back((length - size.shift) / size.scale);
    if (dimensions[dimension] * size.scale + size.shift != length) return false;
  }
  return true;
}

// Why the method cannot take these arguments, or nothing.
inline std::string objection(const Method& method, const std::vector<View>& arguments,
                             std::vector<std::int64_t>& dimensions) {
  dimensions.clear();
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    const Input& input = method.inputs[index];
    const View& given = arguments[index];
    if (!fits(input, given, dimensions)) {
      return std::string(method.name) + " got " + describe(given.dtype, given.shape) + " for " +
             input.name + ". Pass " + input.shown + ".";
    }
  }
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    const Input& input = method.inputs[index];
    const View& given = arguments[index];
    for (std::size_t other = 0; input.mutated && other < arguments.size(); ++other) {
      if (other == index ? given.overlaps_itself() : given.overlaps(arguments[other])) {
        return std::string(method.name) + " writes to " + input.name +
               ", which shares memory with " +
               (other == index ? "itself" : method.inputs[other].name) + ". Pass a copy.";
      }
    }
  }
  return {};
}
