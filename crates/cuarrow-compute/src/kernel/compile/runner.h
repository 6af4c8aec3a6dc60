// Runs the kernel CUARROW_ENTRY on the host device. This file is compiled after the kernel's source.

namespace cuarrow_runner {

template <class... Params>
constexpr unsigned count(void (*)(Params...)) { return sizeof...(Params); }

// The type of the third argument lists the parameters that are still to be taken.
template <class... Params, class... Taken>
void call(void (*kernel)(Params...), void**, void (*)(), const Taken&... taken) { kernel(taken...); }

template <class... Params, class Next, class... Rest, class... Taken>
void call(void (*kernel)(Params...), void** arguments, void (*)(Next, Rest...), const Taken&... taken) {
  call(kernel, arguments + 1, static_cast<void (*)(Rest...)>(nullptr), taken..., *static_cast<Next*>(*arguments));
}

}  // namespace cuarrow_runner

extern "C" __global__ unsigned cuarrow_parameters() { return cuarrow_runner::count(CUARROW_ENTRY); }

extern "C" __global__ void cuarrow_run(void** arguments, unsigned blocks, unsigned threads) {
  gridDim = {blocks, 1, 1};
  blockDim = {threads, 1, 1};
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
    for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
      cuarrow_runner::call(CUARROW_ENTRY, arguments, CUARROW_ENTRY);
}
