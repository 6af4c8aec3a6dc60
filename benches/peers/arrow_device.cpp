// Arrow C++'s side of the test of the C Device Data Interface. It passes each batch of some Arrow streams through
// cuarrow's C library on the GPU, whole and as a slice, and says of each file whether the rows are the same both ways.
// usage: arrow_device FILE...
#include <arrow/api.h>
#include <arrow/c/bridge.h>
#include <arrow/gpu/cuda_api.h>
#include <arrow/io/api.h>
#include <arrow/ipc/api.h>
#include <cuarrow.h>

#include <iostream>

using namespace arrow;
using Batch = std::shared_ptr<RecordBatch>;

CuarrowContext* ctx;
CuarrowResource* pool;
std::shared_ptr<MemoryManager> gpu;

Status check(CuarrowStatus status) { return status ? Status::Invalid(cuarrow_last_error()) : Status::OK(); }

// cuarrow uploads and exports. Arrow C++ imports and downloads.
Result<Batch> to_arrow(const Batch& batch, int64_t offset, int64_t length) {
  ArrowSchema schema;
  ArrowArray on_host;
  ArrowDeviceArray on_gpu;
  ARROW_RETURN_NOT_OK(ExportRecordBatch(*batch->Slice(offset, length), &on_host, &schema));
  ARROW_RETURN_NOT_OK(check(cuarrow_upload(&schema, &on_host, ctx, pool, &on_gpu)));
  ARROW_ASSIGN_OR_RAISE(auto imported, ImportDeviceRecordBatch(&on_gpu, &schema));
  return imported->CopyTo(default_cpu_memory_manager());
}

// And the other way.
Result<Batch> from_arrow(const Batch& batch, int64_t offset, int64_t length) {
  ArrowSchema schema;
  ArrowArray on_host;
  ArrowDeviceArray on_gpu;
  // Its export would count a slice's nulls on the CPU, so that is done while they are there.
  Batch slice = batch->Slice(offset, length);
  for (const auto& column : slice->columns()) column->null_count();
  ARROW_ASSIGN_OR_RAISE(auto uploaded, slice->CopyTo(gpu));
  ARROW_ASSIGN_OR_RAISE(auto context, cuda::CudaDeviceManager::Instance().ValueOrDie()->GetContext(0));
  ARROW_RETURN_NOT_OK(context->Synchronize());
  ARROW_RETURN_NOT_OK(ExportDeviceRecordBatch(*uploaded, nullptr, &on_gpu, &schema));
  ARROW_RETURN_NOT_OK(check(cuarrow_download(&schema, &on_gpu, ctx, &on_host)));
  return ImportRecordBatch(&on_host, &schema);
}

Status compare(const char* path, decltype(to_arrow) pass) {
  ARROW_ASSIGN_OR_RAISE(auto file, io::ReadableFile::Open(path));
  ARROW_ASSIGN_OR_RAISE(auto reader, ipc::RecordBatchStreamReader::Open(file));
  ARROW_ASSIGN_OR_RAISE(auto batches, reader->ToRecordBatches());
  for (const Batch& batch : batches)
    for (int64_t skipped : {int64_t(0), batch->num_rows() / 3}) {
      int64_t length = batch->num_rows() - 2 * skipped;
      ARROW_ASSIGN_OR_RAISE(auto passed, pass(batch, skipped, length));
      if (!passed->Equals(*batch->Slice(skipped, length))) return Status::Invalid("the rows differ");
    }
  return Status::OK();
}

int main(int count, char** paths) {
  CuarrowDevice* device;
  if (cuarrow_device_open("cuda:0", &device) || cuarrow_context_new(device, nullptr, &ctx) ||
      cuarrow_pool_new(device, 0, &pool))
    return std::cerr << cuarrow_last_error() << std::endl, 1;
  gpu = cuda::CudaDevice::Make(0).ValueOrDie()->default_memory_manager();
  for (int index = 1; index < count; index++) {
    std::cout << paths[index] << " to Arrow: " << compare(paths[index], to_arrow) << std::endl;
    std::cout << paths[index] << " from Arrow: " << compare(paths[index], from_arrow) << std::endl;
  }
  gpu.reset();
}
