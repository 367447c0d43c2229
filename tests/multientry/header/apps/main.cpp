// Usage: app SCENARIO FILE [ARGUMENT]. The scenarios that are templates serve both state layouts.

#include "counter.h"
#include "counter.h"
#include "heavy.h"
#include "heavy_caller.h"
#include "notebook.h"
#include "notebook_caller.h"

#include <executorch/extension/data_loader/file_data_loader.h>

#include <numeric>
#include <thread>

#include "show.h"

extern "C" std::size_t __sanitizer_get_current_allocated_bytes();
void names(const std::string& path);

using namespace executorch::aten;
using namespace executorch::extension;
using namespace executorch::runtime;

// `ramp` of the tests' programs.
TensorPtr ramp(std::vector<SizesType> shape, float start = 0) {
  std::vector<float> values(std::accumulate(shape.begin(), shape.end(), 1, std::multiplies<>()));
  std::iota(values.begin(), values.end(), start);
  return make_tensor_ptr(std::move(shape), std::move(values));
}

// A view of floats, which make_tensor_ptr would refuse unless it is dense.
struct Strided {
  Strided(float* data, std::vector<SizesType> shape, std::vector<StridesType> steps,
          std::vector<DimOrderType> dims = {})
      : sizes(shape), strides(steps), order(dims),
        impl(ScalarType::Float, sizes.size(), sizes.data(), data, order.data(), strides.data()) {}
  std::vector<SizesType> sizes;
  std::vector<StridesType> strides;
  std::vector<DimOrderType> order;
  TensorImpl impl;
  Tensor tensor{&impl};
};

template <typename Session>
void show_state(const std::string& label, Session& session) {
  const auto values = session.snapshot();
  for (const auto& [name, value] : *values) show(label + " " + name, value);
}

void count(const std::string& path) {
  auto counter = Counter::load(path);
  show("load", counter.error());
  if (!counter.ok()) return;
  counter->tick();
  auto total = counter->peek();
  show("first", total->const_data_ptr<float>()[0]);
  static_assert(std::is_same_v<decltype(counter->tick()), Error>);
  static_assert(std::is_same_v<decltype(total), Result<Tensor>>);

  auto file = FileDataLoader::from(path.c_str());
  auto again = Counter::load(std::make_unique<FileDataLoader>(std::move(*file)));
  show("from a loader", again->peek());
  show("no loader", Counter::load(std::unique_ptr<DataLoader>()).error());
}

// Each call is a letter, in upper case for the second of two conversations.
template <typename Book>
void replay(Book& first, const std::string& script) {
  auto second = first.fork();
  typename Book::Snapshot saved = *first.snapshot();
  for (std::size_t turn = 0; turn < script.size(); ++turn) {
    Book& book = std::isupper(script[turn]) ? *second : first;
    const auto start = static_cast<float>(turn % 7);
    switch (std::tolower(script[turn])) {
      case 'a': show("append", book.append(ramp({2 + static_cast<int>(turn % 3), 4}, start))); break;
      case 'b': show("blend", book.blend(ramp({3}, start), start / 3, turn, turn % 2)); break;
      case 'p': show("peek", book.peek()); break;
      case 'r': show("reset", book.reset()); break;
      case 's': saved = *book.snapshot(); break;
      case 'u': show("restore", book.restore(saved)); break;
    }
  }
  show_state("first", first);
  show_state("second", *second);
}

template <typename Book>
void signatures(Book& book) {
  show("defaults", book.blend(*ramp({3})));
  book.append(ramp({3, 4}));
  auto summary = book.summary(ramp({5}));
  show("summary", summary->total);
  show("summary", summary->length);
  show("summary", summary->unit);
  show("summary", summary->ends_0);
  show("summary", summary->ends_1);
  show("nested", book.nested(/*pair_0=*/ramp({3}), /*pair_1=*/ramp({3}, 5), /*options_gain=*/0.25));
  show("tied", book.tied(ramp({3}), ramp({6})));
  show("fixed", book.branch(ramp({3}), true));

  const std::int64_t rate = *book.rate();
  const std::array<std::int64_t, 3> stops = *book.stops();
  show("constants", rate);
  show("constants", book.gain());
  show("constants", book.causal());
  show("constants", book.title());
  show("constants", book.window());
  show("constants", stops[2]);
}

template <typename Book>
void results(Book& book) {
  auto crossed = book.cross(ramp({3}), ramp({3}, 5));
  auto again = book.cross(crossed->item_1, crossed->item_0);
  const auto& [left, right] = *again;
  show("crossed", left);
  show("crossed", right);
  show("chained", book.blend(*book.blend(left)));

  auto before = book.peek();
  auto other = book.fork();
  book.append(ramp({4, 4}));
  other->append(ramp({2, 4}, 9));
  other->peek();
  show("before", before);

  // A result may lie in the file, in the state, or where this call's results go.
  book.shift(*book.window());
  show("window", book.window());
  book.shift(*book.edge());
  show("edge", book.edge());
  auto shifted = book.shift(ramp({3}));
  auto twice = book.shift(shifted->item_0);
  show("twice", twice->item_0);
  show("twice", twice->item_1);
}

template <typename Book>
void strides(Book& book) {
  TensorPtr memory = ramp({16});
  float* data = memory->mutable_data_ptr<float>();
  show("transposed", book.append(make_tensor_ptr({3, 4}, data, {1, 0}, {1, 3})));
  show("dim order alone", book.append(Strided(data, {2, 4}, {}, {1, 0}).tensor));
  show("no strides", book.blend(Strided(data, {3}, {}).tensor));
  show("stepped", book.blend(Strided(data, {3}, {5}).tensor));
  show("expanded", book.blend(Strided(data + 2, {3}, {0}).tensor));
  book.shift(Strided(data, {3}, {1}).tensor);
  book.shift(Strided(data + 4, {3}, {4}).tensor);
  show("memory", memory);
  book.set_state("grid", make_tensor_ptr({3, 4}, data, {1, 0}, {1, 3}));
  show("grid", book.get_state("grid"));
}

template <typename Book>
void refusals(Book& book) {
  const auto refused = [&](const std::string& label, Error error) {
    show(label, error);
    show(label, book.last_error());
  };
  book.append(ramp({4, 4}));
  book.append(ramp({3, 4}));
  TensorPtr x = ramp({4});
  float* data = x->mutable_data_ptr<float>();
  refused("dtype", book.append(zeros({2, 4}, ScalarType::Double)).error());
  refused("rank", book.append(ramp({8})).error());
  refused("fixed size", book.append(ramp({2, 3})).error());
  refused("too short", book.append(ramp({1, 4})).error());
  refused("too long", book.append(ramp({5, 4})).error());
  refused("untied", book.tied(ramp({3}), ramp({4})).error());
  refused("odd", book.tied(ramp({3}), ramp({7})).error());
  refused("null", book.append(TensorPtr()).error());
  refused("no memory", book.blend(Strided(nullptr, {3}, {1}).tensor).error());
  refused("overlap", book.add_to(from_blob(data, {3}), from_blob(data + 1, {3})));
  refused("expanded", book.shift(Strided(data, {3}, {0}).tensor).error());
  refused("full", book.append(ramp({2, 4})).error());
  refused("get unknown", book.get_state("page").error());
  refused("set unknown", book.set_state("page", x));
  refused("set shape", book.set_state("column", x));
  refused("set dtype", book.set_state("position", zeros({})));
  auto values = *book.snapshot();
  values["grid"] = ramp({3, 4}, 50);
  refused("restore aliases", book.restore(values));
  values["rows"] = x;
  refused("restore shape", book.restore(values));
  values.erase("rows");
  refused("restore part", book.restore(values));
  show("x", x);
  show_state("after", book);
}

template <typename Book>
void aliases(Book& book) {
  auto column = book.get_state("column");
  book.set_state("column", ramp({3}, 70));
  show("column", column);
  show("blend", book.blend(ramp({3})));
  show_state("after", book);
  book.reset_state();
  show_state("reset", book);
}

template <typename Book>
void resume(Book& book, const std::string& path, bool anyway) {
  show("restore", book.restore(path, anyway));
  show("why", book.last_error());
  show("append", book.append(ramp({2, 4})));
  show_state("after", book);
}

template <typename Book>
void threads(Book& book) {
  auto fork = book.fork();
  const auto work = [](Book* own, float start) {
    for (int turn = 0; turn < 300; ++turn) own->blend(ramp({3}, start));
  };
  std::thread other(work, &*fork, 1.0f);
  work(&book, 2.0f);
  other.join();
  show_state("first", book);
  show_state("second", *fork);
}

template <typename Book>
void notebook(const std::string& scenario, const std::string& path, const std::string& argument) {
  // The session in use outlives the one that loaded the file.
  auto book = Book::load(path)->fork();
  if (scenario == "replay") replay(*book, argument);
  if (scenario == "signatures") signatures(*book);
  if (scenario == "results") results(*book);
  if (scenario == "strides") strides(*book);
  if (scenario == "refusals") refusals(*book);
  if (scenario == "aliases") aliases(*book);
  if (scenario == "resume") resume(*book, argument, false);
  if (scenario == "resume anyway") resume(*book, argument, true);
  if (scenario == "threads") threads(*book);
}

template <typename Model>
void weigh(const std::string& path) {
  const std::size_t start = __sanitizer_get_current_allocated_bytes();
  auto model = Model::load(path);
  show("load", model.error());
  if (!model.ok()) return;
  std::vector<Model> forks;
  for (int fork = 0; fork < 8; ++fork) {
    auto made = model->fork();
    forks.push_back(std::move(*made));
    forks.back().first(ramp({1, 1024}, fork));
  }
  for (Model& fork : forks) show("second", fork.second());
  show("bytes", __sanitizer_get_current_allocated_bytes() - start);
}

int main(int argc, char** argv) {
  const std::string scenario = argv[1], path = argv[2], argument = argc > 3 ? argv[3] : "";
  const bool caller = path.find("_caller.pte") != std::string::npos;
  if (scenario == "count") {
    count(path);
  } else if (scenario == "names") {
    names(path);
  } else if (scenario == "weigh") {
    (caller ? weigh<HeavyCaller> : weigh<Heavy>)(path);
  } else {
    (caller ? notebook<NotebookCaller> : notebook<Notebook>)(scenario, path, argument);
  }
}
