// Usage: chat FILE [MAX_TOKENS]. Reads a prompt's token ids, and streams the model's reply.

#include "chat.h"

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <iterator>
#include <vector>

using executorch::extension::from_blob;

namespace {

std::int64_t likeliest(const Chat::Tensor& logits) {
  const float* first = logits.const_data_ptr<float>();
  return std::max_element(first, first + logits.numel()) - first;
}

Chat::TensorPtr as_row(std::int64_t* tokens, std::int64_t count) {
  return from_blob(tokens, {1, static_cast<int>(count)}, executorch::aten::ScalarType::Long);
}

int fail(const std::string& why) {
  std::cerr << "\n" << why << "\n";
  return 1;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) return fail("Usage: chat FILE [MAX_TOKENS] < token ids");
  const int limit = argc > 2 ? std::atoi(argv[2]) : 200;
  auto chat = Chat::load(argv[1]);
  if (!chat.ok()) return fail(std::string("Cannot load ") + argv[1]);

  std::vector<std::int64_t> prompt(std::istream_iterator<std::int64_t>(std::cin), {});
  if (prompt.empty()) return fail("The prompt is empty. Pipe in what prompt.py prints.");
  const auto length = static_cast<std::int64_t>(prompt.size());
  const std::int64_t chunk = *chat->chunk();
  std::int64_t token = 0;
  for (std::int64_t fed = 0; fed < length; fed += chunk) {
    auto logits = chat->prefill(as_row(prompt.data() + fed, std::min(chunk, length - fed)));
    if (!logits.ok()) return fail(chat->last_error());
    token = likeliest(*logits);
  }

  // These results stay valid below, as their methods are not called again.
  const auto* spellings = chat->spellings()->const_data_ptr<char>();
  const auto* starts = chat->spelling_starts()->const_data_ptr<std::int64_t>();
  const auto stops = *chat->stop_tokens();
  for (int count = 0; count < limit && !std::count(stops.begin(), stops.end(), token); ++count) {
    std::cout.write(spellings + starts[token], starts[token + 1] - starts[token]).flush();
    auto logits = chat->step(as_row(&token, 1));
    if (!logits.ok()) return fail(chat->last_error());
    token = likeliest(*logits);
  }
  std::cout << "\n";
}
