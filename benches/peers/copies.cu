// The driver's own copies of 1 GiB, beside transfer.rs.
#include "common.hpp"

int main() {
  open_device();
  CUdeviceptr on_gpu;
  char *pinned, *ordinary = static_cast<char*>(malloc(GiB));
  CU(cuMemAlloc(&on_gpu, GiB));
  CU(cuMemAllocHost(reinterpret_cast<void**>(&pinned), GiB));
  memset(ordinary, 1, GiB);
  auto time = [](const char* name, auto work) {
    double micros = median_us(5, [&] { work(); CU(cuCtxSynchronize()); });
    report("transfers", name, "the driver", GiB / 1e3 / micros, "GB/s");
  };
  time("up, from pinned memory", [&] { CU(cuMemcpyHtoD(on_gpu, pinned, GiB)); });
  time("up, from ordinary memory", [&] { CU(cuMemcpyHtoD(on_gpu, ordinary, GiB)); });
  time("down, to pinned memory", [&] { CU(cuMemcpyDtoH(pinned, on_gpu, GiB)); });
  time("down, to ordinary memory that has been used before", [&] { CU(cuMemcpyDtoH(ordinary, on_gpu, GiB)); });
  // A download that makes arrays pays for the first touch of their pages. These are never freed, so that is not timed.
  time("down, to new ordinary memory", [&] { CU(cuMemcpyDtoH(malloc(GiB), on_gpu, GiB)); });
}
