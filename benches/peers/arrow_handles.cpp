// Arrow C++'s side of the tests of CUDA IPC handles. It prints a handle of its own in hex. It then reads the handle of
// a lone batch and that of a stream, and says of each whether it holds the same rows.
#include <arrow/api.h>
#include <arrow/gpu/cuda_api.h>
#include <arrow/io/api.h>
#include <arrow/ipc/api.h>

#include <iostream>

using namespace arrow;

Result<std::shared_ptr<RecordBatch>> make_batch() {
  Int64Builder numbers;
  StringBuilder words;
  auto items = std::make_shared<Int32Builder>();
  ListBuilder lists(default_memory_pool(), items);
  for (int row = 3; row < 1000; row++) {
    ARROW_RETURN_NOT_OK(row % 3 ? numbers.Append(row * 1001) : numbers.AppendNull());
    ARROW_RETURN_NOT_OK(row % 5 ? words.Append("word " + std::to_string(row)) : words.AppendNull());
    ARROW_RETURN_NOT_OK(lists.Append(row % 7 > 0));
    for (int item = 0; row % 7 && item < row % 4; item++)
      ARROW_RETURN_NOT_OK(item == 1 ? items->AppendNull() : items->Append(row + item));
  }
  auto fields = schema({field("number", int64()), field("word", utf8()), field("list", list(int32()))});
  return RecordBatch::Make(fields, 997, {*numbers.Finish(), *words.Finish(), *lists.Finish()});
}

Result<std::shared_ptr<cuda::CudaBuffer>> open_next(cuda::CudaContext& context) {
  std::string hex, bytes;
  if (!std::getline(std::cin, hex)) return Status::IOError("no handle came");
  for (size_t at = 0; at < hex.size(); at += 2) bytes += char(std::stoi(hex.substr(at, 2), nullptr, 16));
  ARROW_ASSIGN_OR_RAISE(auto handle, cuda::CudaIpcMemHandle::FromBuffer(bytes.data()));
  return context.OpenIpcBuffer(*handle);
}

Result<bool> holds(const RecordBatch& on_gpu, const RecordBatch& expected) {
  ARROW_ASSIGN_OR_RAISE(auto copy, on_gpu.CopyTo(default_cpu_memory_manager()));
  ARROW_RETURN_NOT_OK(copy->ValidateFull());
  return copy->Equals(expected);
}

Status run() {
  ARROW_ASSIGN_OR_RAISE(auto manager, cuda::CudaDeviceManager::Instance());
  ARROW_ASSIGN_OR_RAISE(auto context, manager->GetContext(0));
  ARROW_ASSIGN_OR_RAISE(auto batch, make_batch());
  ARROW_ASSIGN_OR_RAISE(auto own, cuda::SerializeRecordBatch(*batch, context.get()));
  ARROW_RETURN_NOT_OK(context->Synchronize());
  ARROW_ASSIGN_OR_RAISE(auto handle, own->ExportForIpc());
  ARROW_ASSIGN_OR_RAISE(auto bytes, handle->Serialize());
  std::cout << bytes->ToHexString() << std::endl;

  for (bool is_stream : {false, true}) {
    bool is_equal;
    {
      ARROW_ASSIGN_OR_RAISE(auto region, open_next(*context));
      ipc::DictionaryMemo memo;
      auto fields = batch->schema();
      if (is_stream) {
        std::string start(std::min<int64_t>(region->size(), 4096), 0);
        ARROW_RETURN_NOT_OK(region->CopyToHost(0, start.size(), start.data()));
        io::BufferReader reader(Buffer::FromString(start));
        ARROW_ASSIGN_OR_RAISE(fields, ipc::ReadSchema(&reader, &memo));
        ARROW_ASSIGN_OR_RAISE(int64_t position, reader.Tell());
        region = std::make_shared<cuda::CudaBuffer>(region, position, region->size() - position);
      }
      ARROW_ASSIGN_OR_RAISE(auto read, cuda::ReadRecordBatch(fields, &memo, region));
      ARROW_ASSIGN_OR_RAISE(is_equal, holds(*read, *batch));
    }
    std::cout << (is_equal ? "equal" : "different") << std::endl;
  }
  return Status::OK();
}

int main() {
  Status status = run();
  if (!status.ok()) std::cerr << status << std::endl;
  return !status.ok();
}
