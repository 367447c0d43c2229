// ExecuTorch has one pool of threads for the process. A loaded XNNPACK method keeps the pool's
// address, and resizing the pool frees it, so that is safe only while no session is loaded.

class PoolUser {
 public:
  PoolUser() { add(1); }
  ~PoolUser() { add(-1); }
  PoolUser(const PoolUser&) = delete;
  PoolUser& operator=(const PoolUser&) = delete;

 private:
  static void add(int change) {
    const std::lock_guard<std::mutex> turn(::multientry_process::pool_mutex);
    ::multientry_process::pool_users += change;
  }
};

// An app that never calls this does not have to link the pool.
inline Error resize_pool(int count) {
  if (count < 1 || count > 256) {
    ET_LOG(Error, "set_num_threads got %d. Pass a number from 1 to 256.", count);
    return Error::InvalidArgument;
  }
  const std::lock_guard<std::mutex> turn(::multientry_process::pool_mutex);
  auto* pool = executorch::extension::threadpool::get_threadpool();
  if (pool == nullptr) return Error::Internal;
  if (pool->get_thread_count() == static_cast<std::size_t>(count)) return Error::Ok;
  if (::multientry_process::pool_users > 0) {
    ET_LOG(Error, "A session is using the threads. Call set_num_threads while none is loaded.");
    return Error::InvalidState;
  }
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  return pool->_unsafe_reset_threadpool(static_cast<std::uint32_t>(count)) ? Error::Ok
                                                                           : Error::Internal;
#pragma GCC diagnostic pop
}
