// Usage: plain SCENARIO FILE [ARGUMENT...]. A client of ExecuTorch's Module, with no header of ours.

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <array>
#include <numeric>

#include "show.h"

using namespace executorch::extension;
using executorch::runtime::EValue;

std::vector<float> ramp(std::size_t count, float start) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), start);
  return values;
}

void count(const std::string& path, bool share) {
  Module module(path, Module::LoadMode::Mmap, nullptr, nullptr, nullptr, share);
  const auto total = [](executorch::runtime::Result<EValue> result) {
    result.ok() ? show("total", result->toTensor()) : show("status", result.error());
  };
  show("ready", module.get("multientry_ready")->toBool());
  show("status", module.execute("tick").error());
  show("status", module.execute("reset_state").error());
  show("ready", module.get("multientry_ready")->toBool());
  total(module.get("peek"));
  show("status", module.execute("init").error());
  total(module.get("step", make_tensor_ptr(ramp(4, 1))));
  total(module.get("step", make_tensor_ptr(ramp(4, 5))));
  total(module.get("peek"));
}

void convention(const std::string& path) {
  Module module(path, Module::LoadMode::Mmap, nullptr, nullptr, nullptr, true);
  executorch::runtime::BackendOptions<1> xnnpack;
  xnnpack.set_option("weight_cache_enabled", true);
  executorch::runtime::LoadBackendOptionsMap options;
  options.set_options("XnnpackBackend", xnnpack.view());
  show("status", module.load(options));
  show("status", module.execute("reset_state").error());
  auto x = make_tensor_ptr(ramp(3, 0)), y = make_tensor_ptr(ramp(3, 5));
  auto gain = scalar_tensor(0.25, executorch::aten::ScalarType::Double);
  show("nested", module.get("nested", {x, y, gain})->toTensor());

  const auto summary = module.execute("summary", make_tensor_ptr(ramp(5, 0)));
  show("summary", summary->size());
  show("summary", summary->at(1).toInt());
  show("summary", std::string(summary->at(2).toString()));
  show("summary", summary->at(4).toTensor());

  show("shift", module.execute("shift", x)->size());
  show("shift", x);

  for (int call = 0; call < 3; ++call) {
    show("append", module.execute("append", make_tensor_ptr({4, 4}, ramp(16, 0))).error());
  }
  show("failed check", module.get("multientry_failed_check")->toTensor().const_data_ptr<int>()[0]);
}

// The phone bindings use default flags, and wrap the app's memory in new tensors at each call.
// `blocks` are the manifest's for append, as the digits of a string.
void phone(const std::string& path, const std::string& blocks) {
  Module module(path);
  const auto reset = module.method_meta("reset_state");
  std::array<std::vector<std::vector<std::uint8_t>>, 2> states;
  const auto wrap = [&](int who, std::size_t block) {
    const auto info = reset->input_tensor_meta(block);
    void* memory = states[who][block].data();
    return from_blob(memory, {info->sizes().begin(), info->sizes().end()}, info->scalar_type());
  };
  const auto call = [&](const char* name, const std::vector<TensorPtr>& tensors) {
    return module.execute(name, std::vector<EValue>(tensors.begin(), tensors.end()));
  };

  for (int who : {0, 1}) {
    std::vector<TensorPtr> all;
    for (std::size_t block = 0; block < reset->num_inputs(); ++block) {
      states[who].emplace_back(reset->input_tensor_meta(block)->nbytes() + 16, 0x5A);
      all.push_back(wrap(who, block));
    }
    show("ready", call("multientry_ready", {all.back()})->at(0).toBool());
    show("status", call("reset_state", all).error());
    show("ready", call("multientry_ready", {all.back()})->at(0).toBool());
  }
  float start = 0;
  for (int who : {0, 1, 1, 0, 1, 0}) {
    std::vector<TensorPtr> inputs = {make_tensor_ptr({2, 4}, ramp(8, start++))};
    for (char block : blocks) inputs.push_back(wrap(who, block - '0'));
    show("append", call("append", inputs)->at(0).toTensor());
  }
}

int main(int, char** argv) {
  const std::string scenario = argv[1];
  if (scenario == "shared" || scenario == "unshared") count(argv[2], scenario == "shared");
  if (scenario == "convention") convention(argv[2]);
  if (scenario == "phone") phone(argv[2], argv[3]);
}
