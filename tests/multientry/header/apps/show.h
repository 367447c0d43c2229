// Printing values as lines of JSON, which the tests compare with eager's.
#pragma once

#include <executorch/runtime/core/exec_aten/exec_aten.h>
#include <executorch/runtime/core/result.h>

#include <cstdio>
#include <memory>
#include <sstream>
#include <string>
#include <type_traits>

template <typename T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0>
std::string json(T number) {
  std::ostringstream text;
  text.precision(17);
  text << std::boolalpha << number;
  return text.str();
}

inline std::string json(executorch::runtime::Error error) { return json(static_cast<int>(error)); }

inline std::string json(const std::string& text) {
  std::string quoted = "\"";
  for (unsigned char byte : text) {
    char escape[8];
    std::snprintf(escape, sizeof escape, byte < 32 || byte == '"' || byte == '\\' ? "\\u%04x" : "%c",
                  byte);
    quoted += escape;
  }
  return quoted + "\"";
}

// Nested lists, as Python's `tolist` gives.
inline std::string json(const executorch::aten::Tensor& tensor, int dim = 0, long offset = 0) {
  using executorch::aten::ScalarType;
  if (dim == tensor.dim()) {
    switch (tensor.scalar_type()) {
      case ScalarType::Bool: return json(tensor.const_data_ptr<bool>()[offset]);
      case ScalarType::Long: return json(tensor.const_data_ptr<int64_t>()[offset]);
      case ScalarType::Float: return json(tensor.const_data_ptr<float>()[offset]);
      default: return "null";
    }
  }
  std::string list = "[";
  for (long row = 0; row < tensor.size(dim); ++row) {
    list += (row ? "," : "") + json(tensor, dim + 1, offset + row * tensor.strides()[dim]);
  }
  return list + "]";
}

template <typename T>
std::string json(const std::shared_ptr<T>& pointer) {
  return json(*pointer);
}

template <typename T>
std::string json(const executorch::runtime::Result<T>& result) {
  return result.ok() ? json(*result) : "{\"error\":" + json(result.error()) + "}";
}

template <typename T>
void show(const std::string& label, const T& value) {
  std::printf("[%s,%s]\n", json(label).c_str(), json(value).c_str());
}
