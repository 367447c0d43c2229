// Dtypes, by their names in ExecuTorch, in PyTorch and in safetensors.

using executorch::aten::ScalarType;

struct Dtype {
  ScalarType type;
  std::string_view name;
  std::string_view stored;
};

inline constexpr Dtype dtypes[] = {
    {ScalarType::BFloat16, "bfloat16", "BF16"},
    {ScalarType::Bits16, "bits16", ""},
    {ScalarType::Bool, "bool", "BOOL"},
    {ScalarType::Byte, "uint8", "U8"},
    {ScalarType::Char, "int8", "I8"},
    {ScalarType::ComplexDouble, "complex128", "pair of F64"},
    {ScalarType::ComplexFloat, "complex64", "pair of F32"},
    {ScalarType::ComplexHalf, "complex32", "pair of F16"},
    {ScalarType::Double, "float64", "F64"},
    {ScalarType::Float, "float32", "F32"},
    {ScalarType::Float8_e4m3fn, "float8_e4m3fn", "F8_E4M3"},
    {ScalarType::Float8_e4m3fnuz, "float8_e4m3fnuz", "F8_E4M3FNUZ"},
    {ScalarType::Float8_e5m2, "float8_e5m2", "F8_E5M2"},
    {ScalarType::Float8_e5m2fnuz, "float8_e5m2fnuz", "F8_E5M2FNUZ"},
    {ScalarType::Half, "float16", "F16"},
    {ScalarType::Int, "int32", "I32"},
    {ScalarType::Long, "int64", "I64"},
    {ScalarType::Short, "int16", "I16"},
    {ScalarType::UInt16, "uint16", "U16"},
    {ScalarType::UInt32, "uint32", "U32"},
    {ScalarType::UInt64, "uint64", "U64"},
};

constexpr ScalarType dtype_named(std::string_view name,
                                 std::string_view Dtype::*column = &Dtype::name) {
  for (const Dtype& dtype : dtypes) {
    if (dtype.*column == name && !name.empty()) return dtype.type;
  }
  return ScalarType::Undefined;
}

inline std::string dtype_name(ScalarType type, std::string_view Dtype::*column = &Dtype::name) {
  for (const Dtype& dtype : dtypes) {
    if (dtype.type == type) return std::string(dtype.*column);
  }
  return executorch::runtime::toString(type);
}
