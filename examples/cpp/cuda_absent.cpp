// Stands in for the CUDA half where thinly was built for the CPU only.
#include <stdexcept>

#include "machine.h"

std::unique_ptr<Machine> cuda_machine() {
  throw std::runtime_error("this thinly was built without CUDA; build it with nvcc on PATH");
}
