// What thinly leaves to its caller: memory, and a stream or threads.
#pragma once

#include <thinly/context.h>
#include <thinly/view.h>

#include <cstring>
#include <memory>
#include <vector>

/// A device. What it allocates lasts as long as it does.
class Machine {
 public:
  virtual ~Machine() = default;

  virtual thinly::Context context() const = 0;
  /// Aligned to `kBufferAlignment`. Every bit is set, so a result that is never written is NaN.
  virtual void* allocate(int64_t bytes) = 0;
  /// In either direction, after all the work so far.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;

  thinly::Target target() const { return thinly::target_of(context().device); }

  thinly::Workspace workspace(int64_t bytes) {
    return {static_cast<std::byte*>(allocate(bytes)), static_cast<size_t>(bytes)};
  }

  template <class T>
  T* upload(const T* data, int64_t count) {
    void* room = allocate(count * sizeof(T));
    copy(room, data, count * sizeof(T));
    return static_cast<T*>(room);
  }
};

class CpuMachine : public Machine {
 public:
  // With no `parallel_for`, the products run on the calling thread.
  thinly::Context context() const override { return {.device = thinly::Device::kCpu}; }

  void* allocate(int64_t bytes) override {
    std::vector<Line>& lines = memory_.emplace_back(bytes / sizeof(Line) + 1);
    return std::memset(lines.data(), 0xff, bytes);
  }

  void copy(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }

 private:
  struct alignas(thinly::kBufferAlignment) Line {
    std::byte bytes[thinly::kBufferAlignment];
  };
  std::vector<std::vector<Line>> memory_;
};

/// The current GPU. Throws if there is none.
std::unique_ptr<Machine> cuda_machine();
