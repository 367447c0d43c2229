// Usage: files SCENARIO PROGRAM [PATH...]. Checksums, saved snapshots, memory and threads.

#include "awkward.h"
#include "cache.h"
#include "heavy.h"
#include "learning.h"
#include "remembering.h"

#include <executorch/extension/data_loader/file_data_loader.h>

#include "show.h"

using executorch::extension::FileDataLoader;
using Paths = std::vector<std::string>;

void load_each(const Paths& paths) {
  for (const std::string& path : paths) {
    show("path", Heavy::load(path).error());
    auto file = FileDataLoader::from(path.c_str());
    show("loader", Heavy::load(std::make_unique<FileDataLoader>(std::move(*file))).error());
  }
}

template <typename Model>
void restore_each(const std::string& program, const Paths& paths) {
  auto model = Model::load(program);
  for (const std::string& path : paths) {
    show("restore", model->restore(path));
    show("save", model->snapshot(path + ".again"));
  }
}

// Goes on from a snapshot for two steps, through a rewind and a fork, and saves the result.
void relay(const std::string& program, const Paths& paths) {
  auto cache = Cache::load(program);
  for (int step = 0; step < 100; ++step) cache->step();
  show("restore", cache->restore(paths[0]));
  const auto start = cache->snapshot();
  for (int step = 0; step < 100; ++step) cache->step();
  cache->restore(*start);
  cache->step();
  auto fork = cache->fork();
  fork->step();
  for (std::size_t at = 1; at < paths.size(); ++at) show("save", fork->snapshot(paths[at]));
}

// `arguments` holds a snapshot to start from, and then the buffers to show.
void remember(const std::string& program, const Paths& arguments) {
  auto model = Remembering::load(program);
  const auto x = executorch::extension::make_tensor_ptr({0.0f, 1.0f, 2.0f});
  show("restore", model->restore(arguments[0]));
  auto fork = model->fork();
  show("step", fork->step(x));
  for (std::size_t at = 1; at < arguments.size(); ++at) show("get", fork->get_state(arguments[at]));
  fork->snapshot(arguments[0]);
}

void learn(const std::string& program, const std::string& snapshot) {
  auto model = Learning::load(program);
  const auto x = executorch::extension::make_tensor_ptr({0.0f, 1.0f, 2.0f});
  show("restore", model->restore(snapshot));
  for (int step = 0; step < 2; ++step) show("loss", model->learn(x));
  model->snapshot(snapshot);
}

long resident_bytes() {
  long size = 0, resident = 0;
  std::ifstream("/proc/self/statm") >> size >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

void memory(const std::string& program) {
  auto cache = Cache::load(program);
  for (int step = 0; step < 32; ++step) cache->step();
  std::vector<executorch::runtime::Result<Cache>> forks;
  std::vector<executorch::runtime::Result<Cache::Snapshot>> snapshots;
  show("resident", resident_bytes());
  while (snapshots.size() < 40) snapshots.push_back(cache->snapshot());
  show("resident", resident_bytes());
  while (forks.size() < 40) forks.push_back(cache->fork());
  show("resident", resident_bytes());
}

void threads(const std::string& program) {
  for (int count : {3, 1}) {
    show("set", Heavy::set_num_threads(count));
    auto model = Heavy::load(program);
    show("set", Cache::set_num_threads(count));
    show("set", Cache::set_num_threads(2));
    show("count", executorch::extension::threadpool::get_threadpool()->get_thread_count());
    show("third", model->third());
  }
  show("set", Heavy::set_num_threads(0));
}

int main(int argc, char** argv) {
  const std::string scenario = argv[1], program = argv[2];
  const Paths paths(argv + 3, argv + argc);
  if (scenario == "load") load_each(paths);
  if (scenario == "restore") restore_each<Cache>(program, paths);
  if (scenario == "restore awkward") restore_each<Awkward>(program, paths);
  if (scenario == "relay") relay(program, paths);
  if (scenario == "remember") remember(program, paths);
  if (scenario == "learn") learn(program, paths[0]);
  if (scenario == "memory") memory(program);
  if (scenario == "threads") threads(program);
}
