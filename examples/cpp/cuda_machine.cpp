// The example's CUDA half: device memory and a stream.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "machine.h"

namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
  }
}

class CudaMachine : public Machine {
 public:
  CudaMachine() { check(cudaStreamCreate(&stream_)); }

  ~CudaMachine() override {
    for (void* room : memory_) cudaFree(room);
    cudaStreamDestroy(stream_);
  }

  thinly::Context context() const override {
    return {.device = thinly::Device::kCuda, .stream = stream_};
  }

  void* allocate(int64_t bytes) override {
    void*& room = memory_.emplace_back();
    check(cudaMalloc(&room, std::max<int64_t>(bytes, 1)));
    check(cudaMemsetAsync(room, 0xff, bytes, stream_));
    return room;
  }

  void copy(void* to, const void* from, size_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_));
    check(cudaStreamSynchronize(stream_));
  }

 private:
  cudaStream_t stream_ = nullptr;
  std::vector<void*> memory_;
};

}  // namespace

std::unique_ptr<Machine> cuda_machine() { return std::make_unique<CudaMachine>(); }
