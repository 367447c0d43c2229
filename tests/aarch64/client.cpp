// Usage: client PROGRAM INTERFACE_DIGEST STATE_BYTES METHOD...
//
// It makes the calls that stdin lists, with the support code of a generated header. A call is a
// method's name, a count, and that many tensors. After each it writes the results, the arguments
// and the state arena. A tensor is a line with its dtype and sizes, followed by its bytes.

#include "support.h"

#include <iomanip>
#include <iostream>

using namespace support;

TensorPtr read_tensor() {
  std::string dtype;
  std::size_t rank = 0;
  std::cin >> dtype >> rank;
  Integers shape(rank);
  for (std::size_t dim = 0; dim < rank; ++dim) std::cin >> shape[dim];
  TensorPtr tensor = zeros(dtype_named(dtype), shape);
  std::cin.ignore().read(static_cast<char*>(tensor->mutable_data_ptr()), tensor->nbytes());
  return tensor;
}

void write_value(const EValue& value) {
  if (value.isTensor()) {
    const Tensor& tensor = value.toTensor();
    std::cout << "{\"dtype\":" << json_of(dtype_name(tensor.scalar_type()))
              << ",\"shape\":" << json_of(view_of(tensor).shape) << "}\n";
    std::cout.write(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
  } else if (value.isDouble()) {
    std::cout << "{\"float\":\"" << std::setprecision(17) << value.toDouble() << "\"}\n";
  } else if (value.isString()) {
    std::cout << json_of(value.toString()) << "\n";
  } else if (value.isBool()) {
    std::cout << std::boolalpha << value.toBool() << "\n";
  } else {
    std::cout << value.toInt() << "\n";
  }
}

int fail(const std::string& message) {
  std::cerr << message << "\n";
  return 1;
}

int main(int argc, char** argv) {
  const std::string path = argv[1];
  const auto file = std::make_shared<File>(path, Module::LoadMode::Mmap);
  Status status = file->open();
  if (!status.ok()) return fail(status.message);
  Interface expected{argv[2], false, {}, {}, {}, {}};
  std::map<std::string, std::size_t> places;
  for (int at = 4; at < argc; ++at) {
    places[argv[at]] = expected.methods.size();
    expected.methods.push_back({argv[at], {}, {}, {}});
  }
  Runtime runtime(file);
  if (status = runtime.load(expected); !status.ok()) return fail(status.message);
  const Block arena{ScalarType::Byte, {std::atoll(argv[3])}, 0};
  const TensorPtr state = tensor_on(runtime.shared_block(arena), arena.dtype, arena.shape);
  if (runtime.method(places["reset_state"]).execute() != Error::Ok) return fail("reset_state");

  std::string name;
  for (std::size_t count = 0; std::cin >> name >> count;) {
    executorch::runtime::Method& method = runtime.method(places.at(name));
    std::vector<TensorPtr> arguments;
    for (std::size_t place = 0; place < count; ++place) {
      if (method.set_input(*arguments.emplace_back(read_tensor()), place) != Error::Ok) {
        return fail(name + " refused an argument");
      }
    }
    if (method.execute() != Error::Ok) return fail(name + " failed");
    for (std::size_t place = 0; place < method.outputs_size(); ++place) {
      write_value(method.get_output(place));
    }
    for (const TensorPtr& argument : arguments) write_value(*argument);
    write_value(*state);
  }
}
