// cuarrow: Apache Arrow tables in GPU memory. Generated from the library's source; do not edit.
//
// Errors
// - A call that fails returns a status, leaves `result` alone, and sets `cuarrow_last_error`. `result` must not be an input.
// - A stream's `get_next` fails with EPIPE if its sender has gone, ECANCELED if the sender aborted, ENODEV if the GPU has
//   failed, or with EPROTO, ENOMEM, EINVAL, ENOSYS, EIO or ETIMEDOUT. Only after ETIMEDOUT can it be called again.
// - A negative timeout means no limit.
//
// Ownership
// - A call borrows what it takes as a const pointer: you still own it, and may release or free it once the call returns.
// - A call that moves an array takes ownership of it, and sets your struct's `release` to null. A call that moves an array,
//   or frees an object, does so even when it fails.
// - You release an array that you own by calling `array.release(&array)` on its `ArrowArray`.
// - Objects can be freed in any order, and freeing null does nothing. Threads may share what is passed as const.
//
// Arrays
// - A batch is a struct array. An array must have the type that its schema gives. Its buffers must not change until it is
//   released, which may happen on a background thread.
// - An array that a call returns has been validated, and is ready for any stream. If the context is on a stream of yours, the
//   array is ready for that stream, and for others after its `sync_event`, if that is not null. You may release it while the
//   context's stream still has work on it, but other streams must have finished. On the host device it is in CPU memory.
//
// Operations
// - An operation takes `ctx` and `out`. It puts its result on `out` and its temporaries on `cuarrow_context_temp(ctx)`, and it
//   leaks nothing if an allocation fails.
// - A result may share memory with an input that this library made. That memory lasts until both have been released.
// - A result never shares memory with an input from another library. To ensure that, a built-in operation on such an input
//   copies its result once more, and every operation waits for the stream. `cuarrow_validate` avoids both costs.

#ifndef CUARROW_H
#define CUARROW_H

#include <stddef.h>
#include <stdint.h>

// The structs of Arrow's C interfaces, under the guards that their specifications give.
#ifndef ARROW_C_DATA_INTERFACE
#define ARROW_C_DATA_INTERFACE
#define ARROW_FLAG_DICTIONARY_ORDERED 1
#define ARROW_FLAG_NULLABLE 2
#define ARROW_FLAG_MAP_KEYS_SORTED 4
struct ArrowSchema {
  const char *format, *name, *metadata;
  int64_t flags, n_children;
  struct ArrowSchema **children, *dictionary;
  void (*release)(struct ArrowSchema *);
  void *private_data;
};
struct ArrowArray {
  int64_t length, null_count, offset, n_buffers, n_children;
  const void **buffers;
  struct ArrowArray **children, *dictionary;
  void (*release)(struct ArrowArray *);
  void *private_data;
};
#endif

#ifndef ARROW_C_DEVICE_DATA_INTERFACE
#define ARROW_C_DEVICE_DATA_INTERFACE
typedef int32_t ArrowDeviceType;
#define ARROW_DEVICE_CPU 1
#define ARROW_DEVICE_CUDA 2
#define ARROW_DEVICE_CUDA_HOST 3
#define ARROW_DEVICE_OPENCL 4
#define ARROW_DEVICE_VULKAN 7
#define ARROW_DEVICE_METAL 8
#define ARROW_DEVICE_VPI 9
#define ARROW_DEVICE_ROCM 10
#define ARROW_DEVICE_ROCM_HOST 11
#define ARROW_DEVICE_EXT_DEV 12
#define ARROW_DEVICE_CUDA_MANAGED 13
#define ARROW_DEVICE_ONEAPI 14
#define ARROW_DEVICE_WEBGPU 15
#define ARROW_DEVICE_HEXAGON 16
struct ArrowDeviceArray {
  struct ArrowArray array;
  int64_t device_id;
  ArrowDeviceType device_type;
  void *sync_event;
  int64_t reserved[3];
};
#endif

#ifndef ARROW_C_DEVICE_STREAM_INTERFACE
#define ARROW_C_DEVICE_STREAM_INTERFACE
struct ArrowDeviceArrayStream {
  ArrowDeviceType device_type;
  int (*get_schema)(struct ArrowDeviceArrayStream *, struct ArrowSchema *);
  int (*get_next)(struct ArrowDeviceArrayStream *, struct ArrowDeviceArray *);
  const char *(*get_last_error)(struct ArrowDeviceArrayStream *);
  void (*release)(struct ArrowDeviceArrayStream *);
  void *private_data;
};
#endif

// A read maps the server's memory, unless this process cannot see the server's GPU: then it gets copies.
#define CUARROW_COPY_IF_NEEDED 0

// A read gets copies, which hold none of the server's memory.
#define CUARROW_COPY_ALWAYS 1

// A read maps the server's memory, or fails with `CUARROW_DEVICE_MISMATCH`.
#define CUARROW_COPY_NEVER 2

// The outcome of a call. Later versions may add codes.
typedef enum CuarrowStatus {
  // The call succeeded.
  CUARROW_OK = 0,
  // cuarrow has a bug, or the error has no code here.
  CUARROW_INTERNAL = 1,
  // An argument is null, out of range, or does not fit the others.
  CUARROW_INVALID_ARGUMENT = 2,
  // Arrow data is malformed.
  CUARROW_INVALID_DATA = 3,
  // A resource could not supply the memory.
  CUARROW_OUT_OF_MEMORY = 4,
  // The device, the system or cuarrow cannot do this.
  CUARROW_UNSUPPORTED = 5,
  // There is no driver or no such GPU, or the driver is too old.
  CUARROW_DEVICE_UNAVAILABLE = 6,
  // Things from different devices were used together.
  CUARROW_DEVICE_MISMATCH = 7,
  // The device has failed, and cannot be used again by this process.
  CUARROW_DEVICE_LOST = 8,
  // The object was inherited across `fork`.
  CUARROW_FORKED = 9,
  // A driver call failed.
  CUARROW_DRIVER = 10,
  // A system call failed.
  CUARROW_IO = 11,
  // A wait reached its deadline.
  CUARROW_TIMED_OUT = 12,
  // The peer has gone, or has stopped receiving.
  CUARROW_DISCONNECTED = 13,
  // There is no such table.
  CUARROW_NOT_FOUND = 14,
  // The sender refused the request.
  CUARROW_REJECTED = 15,
  // The sender gave up on the stream.
  CUARROW_ABORTED = 16,
  // The peer broke the protocol.
  CUARROW_PROTOCOL = 17,
  // The call needs a stream that is being captured into a CUDA graph.
  CUARROW_CAPTURING = 18,
  // The server is at one of its limits, or is stopping. The same request may succeed later.
  CUARROW_BUSY = 19,
} CuarrowStatus;

// Bytes on a device that you read and write by address, such as a kernel's scratch memory.
typedef struct CuarrowBuffer CuarrowBuffer;

// A client of a table server.
typedef struct CuarrowClient CuarrowClient;

// A stream to queue work on, and a resource for temporaries.
typedef struct CuarrowContext CuarrowContext;

// A CUDA GPU, or the host device, which runs the same calls on ordinary memory.
typedef struct CuarrowDevice CuarrowDevice;

// A function of one row, written in CUDA C++. The same source runs on a GPU and on the host device.
typedef struct CuarrowElementwise CuarrowElementwise;

// Arrow IPC bytes on a GPU, which other processes open by a CUDA IPC handle.
typedef struct CuarrowExport CuarrowExport;

// A Unix socket on which receivers ask for streams.
typedef struct CuarrowListener CuarrowListener;

// A receiver's request, which is waiting for its answer.
typedef struct CuarrowRequest CuarrowRequest;

// A source of device memory, such as a pool.
typedef struct CuarrowResource CuarrowResource;

// The end of a stream that sends batches to one receiver.
typedef struct CuarrowSender CuarrowSender;

// A server that offers named tables to other processes, from threads of its own.
typedef struct CuarrowServer CuarrowServer;

// A server's tables at one moment, in order of their names.
typedef struct CuarrowTableList CuarrowTableList;

// A column that you fill by address, and then freeze.
typedef struct CuarrowWritableArray CuarrowWritableArray;

// The bytes and the allocations that have gone through a resource: those that are live now, the most that were live at once,
// and all that there have been.
typedef struct CuarrowUsage {
  size_t current_bytes;
  size_t peak_bytes;
  size_t total_bytes;
  size_t current_count;
  size_t peak_count;
  size_t total_count;
  // Room for later figures.
  size_t reserved[4];
} CuarrowUsage;

// What a resource holds.
typedef struct CuarrowMemoryReport {
  // The bytes that it has taken from the device, in use or not.
  size_t reserved_bytes;
  // The bytes that are allocated and not yet freed.
  size_t live_bytes;
  // The number of allocations that are not yet freed.
  size_t live_count;
  // The live bytes that other processes hold.
  size_t leased_bytes;
  // Room for later figures.
  size_t reserved[8];
} CuarrowMemoryReport;

// Your own allocator of a device's memory. Any thread may call its functions, and several threads may at once.
//
// On a GPU, the primary context is current during a call, and `stream` is a `CUstream`. On the host device, `stream` is null,
// and no work is still using the memory that `deallocate` gets.
typedef struct CuarrowCallbacks {
  // This is passed to each function.
  void *state;
  // Returns memory that is usable in order on `stream`, or null if there is none. `alignment` is at least 256.
  void *(*allocate)(void *state, size_t size, size_t alignment, void *stream);
  // Takes memory back. Work that is already on `stream` may still be using it.
  void (*deallocate)(void *state, void *memory, size_t size, void *stream);
  // This is called last, when all memory has been freed. It may be null.
  void (*destroy)(void *state);
  // These must be zeros.
  size_t reserved[4];
} CuarrowCallbacks;

// One key of a sort. With both options zero, nulls come first, and then the smallest value.
typedef struct CuarrowSortKey {
  // The name of a column of the batch. It is null if the input is an array.
  const char *column;
  // If this is not zero, the greatest value comes first.
  int descending;
  // If this is not zero, nulls come after all values.
  int nulls_last;
} CuarrowSortKey;

// One argument of `cuarrow_elementwise_call`.
typedef struct CuarrowOperand {
  // The array's type. It is the input's type, or the same values in another layout: large, as views, or in a dictionary.
  const struct ArrowSchema *schema;
  // The values.
  const struct ArrowDeviceArray *array;
  // If this is not zero, the array has one row, whose value is used in every row.
  int is_scalar;
} CuarrowOperand;

// An operation for `cuarrow_check_resource_contract`. It borrows `ctx` and `out` for one call. If it succeeds, it writes its
// arrays to `results`, and the check then owns them. If it fails, it releases what it has made, and returns the failed
// call's status.
typedef enum CuarrowStatus (*CuarrowOperation)(void *state,
                                               const struct CuarrowContext *ctx,
                                               const struct CuarrowResource *out,
                                               struct ArrowDeviceArray *results);

// What `cuarrow_check_resource_contract` found.
typedef struct CuarrowContractReport {
  // The number of the first rule that the operation broke, or 0 if it kept the contract.
  int broken_rule;
  // The report in words. You own it: free it with `cuarrow_string_free`.
  char *text;
  // How many allocations one call asked for, including the staging memory of copies.
  size_t allocations;
  // What one call had taken from `out` when it returned.
  struct CuarrowUsage out;
  // What one call took from the context's temporary resource.
  struct CuarrowUsage temp;
  // Room for later figures.
  size_t reserved[4];
} CuarrowContractReport;

// The options of a server. All zeros gives the defaults.
typedef struct CuarrowServerOptions {
  // If this is not zero, the clients of the server's own user may put and remove tables. By default they can only read.
  int allow_changes;
  // These must be zeros.
  size_t reserved[8];
} CuarrowServerOptions;

// One table of a `CuarrowTableList`, which owns the strings. For the table's schema, call `get_schema` on a read of it.
typedef struct CuarrowTableInfo {
  // Its name, followed by a zero byte.
  const char *name;
  // The bytes in the name. If another language has put a zero byte in the name, read the table by its ticket.
  size_t name_size;
  // The ticket that opens it, until it is replaced or removed.
  const char *ticket;
  // Its number of rows.
  size_t rows;
  // Its number of columns.
  size_t columns;
  // Its number of batches, which shards divide among them.
  size_t batches;
  // The size of its buffers.
  size_t bytes;
} CuarrowTableInfo;

// What to read of a table, and how. All zeros reads the whole table.
typedef struct CuarrowReadOptions {
  // The names of the columns to read, in order, followed by a null pointer. If this is null, every column is read.
  const char *const *columns;
  // Which shard to read, counting from 0. It has batches `shard`, `shard + shards` and so on, of those that have the rows.
  size_t shard;
  // How many shards there are. If both this and `shard` are 0, every batch is read.
  size_t shards;
  // The first row to read.
  size_t start_row;
  // The row after the last one to read, if `has_stop_row` is not zero. It may be past the table's end.
  size_t stop_row;
  // If this is zero, `stop_row` must be 0, and the read goes on to the table's end.
  int has_stop_row;
  // `CUARROW_COPY_IF_NEEDED`, `CUARROW_COPY_ALWAYS` or `CUARROW_COPY_NEVER`.
  int copy;
  // These must be zeros.
  size_t reserved[4];
} CuarrowReadOptions;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Returns the message of the last call that failed on this thread. It is never null. The library owns the message, which is
// valid until another call fails on this thread.
const char *cuarrow_last_error(void);

// Frees a string that this library gave you to own.
void cuarrow_string_free(char *string);

// Opens the device with this name: "cuda:N", "host", or "auto" for cuda:0 if that works and otherwise the host device. You own
// the result: free it with `cuarrow_device_free`.
enum CuarrowStatus cuarrow_device_open(const char *name, struct CuarrowDevice **result);

// Returns the device's CUDA ordinal, or -1 for the host device.
int64_t cuarrow_device_cuda_ordinal(const struct CuarrowDevice *device);

// Frees a device's handle. Its contexts, resources and arrays stay valid.
void cuarrow_device_free(struct CuarrowDevice *device);

// Makes a context with a new stream. Temporaries come from `temp`, or from the device's default pool if `temp` is null. You own
// the result: free it with `cuarrow_context_free`.
enum CuarrowStatus cuarrow_context_new(const struct CuarrowDevice *device,
                                       const struct CuarrowResource *temp,
                                       struct CuarrowContext **result);

// Makes a context on your `CUstream`, which is the legacy default stream if it is null. `temp` and the result are as for
// `cuarrow_context_new`.
//
// You still own the stream, and must keep it until `release` is called with `owner`. That happens on any thread, once nothing
// that was made with the context is left, which may be when another process releases a batch. `release` may be null. It is
// called after a failure too.
enum CuarrowStatus cuarrow_context_on_stream(const struct CuarrowDevice *device,
                                             void *stream,
                                             void *owner,
                                             void (*release)(void *owner),
                                             const struct CuarrowResource *temp,
                                             struct CuarrowContext **result);

// Returns the context's `CUstream`, on which to launch your own kernels, or null on the host device. Do not destroy it.
void *cuarrow_context_stream(const struct CuarrowContext *ctx);

// Returns the resource for temporaries. An operation passes it as the `out` of every step but those that make its result.
// The context owns this handle: do not free it, or use it after the context is freed.
const struct CuarrowResource *cuarrow_context_temp(const struct CuarrowContext *ctx);

// Waits for the work that is on the context's stream.
enum CuarrowStatus cuarrow_context_synchronize(const struct CuarrowContext *ctx);

// Frees a context's handle. The work on its stream goes on, and the arrays that it made stay valid.
void cuarrow_context_free(struct CuarrowContext *ctx);

// Makes a pool, whose memory can be sent to other processes without a copy. `limit` is the most bytes that it takes, or 0 to
// let it grow to the size of the device. You own the result: free it with `cuarrow_resource_free`.
enum CuarrowStatus cuarrow_pool_new(const struct CuarrowDevice *device, size_t limit, struct CuarrowResource **result);

// Gives a pool's unused memory back to the device, and writes its size to `bytes_freed`, which may be null.
enum CuarrowStatus cuarrow_pool_trim(const struct CuarrowResource *pool, size_t *bytes_freed);

// Makes a resource that calls `cuMemAlloc` for each allocation, as CUDA IPC handles need.
// You own the result: free it with `cuarrow_resource_free`.
enum CuarrowStatus cuarrow_direct_new(const struct CuarrowDevice *device, struct CuarrowResource **result);

// Makes a resource that counts the allocations that it passes on to `upstream`, which it keeps alive.
// You own the result: free it with `cuarrow_resource_free`.
enum CuarrowStatus cuarrow_statistics_new(const struct CuarrowResource *upstream, struct CuarrowResource **result);

// Reads the counts of a resource from `cuarrow_statistics_new`.
enum CuarrowStatus cuarrow_statistics_usage(const struct CuarrowResource *statistics, struct CuarrowUsage *result);

// Reads what a resource holds. This fails for a resource made of callbacks, which keeps no count.
enum CuarrowStatus cuarrow_resource_report(const struct CuarrowResource *resource, struct CuarrowMemoryReport *result);

// Frees a resource's handle. The resource itself lasts until all its memory has been freed.
void cuarrow_resource_free(struct CuarrowResource *resource);

// Allocates `size` bytes of zeros from `resource`, aligned to 256 bytes. For an operation's scratch memory, pass
// `cuarrow_context_temp(ctx)`. You own the result: free it with `cuarrow_buffer_free`.
enum CuarrowStatus cuarrow_buffer_new(size_t size,
                                      const struct CuarrowContext *ctx,
                                      const struct CuarrowResource *resource,
                                      struct CuarrowBuffer **result);

// Returns the address of the bytes, which is valid until the buffer is freed. On a GPU, use it on the stream of the context
// that made the buffer. On the host device, use it from the CPU.
void *cuarrow_buffer_address(const struct CuarrowBuffer *buffer);

// Gives the memory back to its resource. You need not wait first: the memory is reused only after the work that is already
// on the context's stream.
void cuarrow_buffer_free(struct CuarrowBuffer *buffer);

// Makes a resource that calls your functions. Its memory must be copied to be sent to another process.
//
// You own the result: free it with `cuarrow_resource_free`. The resource owns `state` until it calls `destroy`. After a
// failure, you still own `state`, and no function is ever called.
enum CuarrowStatus cuarrow_resource_from_callbacks(const struct CuarrowDevice *device,
                                                   struct CuarrowCallbacks callbacks,
                                                   struct CuarrowResource **result);

// Validates an array or a batch in CPU memory, and copies it to `out`. The call moves `array`. You own the result.
enum CuarrowStatus cuarrow_upload(const struct ArrowSchema *schema,
                                  struct ArrowArray *array,
                                  const struct CuarrowContext *ctx,
                                  const struct CuarrowResource *out,
                                  struct ArrowDeviceArray *result);

// Copies an array or a batch to CPU memory, waits for the copy, and validates it. The call moves `array`. You own the result.
enum CuarrowStatus cuarrow_download(const struct ArrowSchema *schema,
                                    struct ArrowDeviceArray *array,
                                    const struct CuarrowContext *ctx,
                                    struct ArrowArray *result);

// Makes a second array over the same memory, so that you can move one into a call and keep the other.
//
// The call replaces `array` with an equal one, or releases it on a failure. You own both arrays. Both count as this library's
// from then on, even if `array` came from another.
enum CuarrowStatus cuarrow_array_clone(const struct ArrowSchema *schema,
                                       struct ArrowDeviceArray *array,
                                       const struct CuarrowContext *ctx,
                                       struct ArrowDeviceArray *result);

// Checks offsets, dictionary keys, views and text on the device, which on a GPU needs NVRTC. Every array that this library
// returns has been checked already, so this is for the arrays of other libraries.
//
// The call replaces `array` with an equal one, or releases it on a failure. You own the new array, which counts as this
// library's, so operations use it with no further check, wait or copy.
enum CuarrowStatus cuarrow_validate(const struct ArrowSchema *schema,
                                    struct ArrowDeviceArray *array,
                                    const struct CuarrowContext *ctx);

// Makes a batch of one column for each of the schema's fields, with no copy. The call moves the `count` columns. You own the
// result.
enum CuarrowStatus cuarrow_batch_from_columns(const struct ArrowSchema *schema,
                                              struct ArrowDeviceArray *columns,
                                              size_t count,
                                              const struct CuarrowContext *ctx,
                                              struct ArrowDeviceArray *result);

// Allocates a column of `length` rows on `out`. It starts as zeros or as empty strings, with no nulls. Its type is a string
// or binary type with offsets, a type of a fixed width, or fixed-size lists of values of a fixed width.
//
// On a GPU, write the column on the context's stream. On the host device, write it from the CPU. Its addresses may be written
// until it is frozen or freed.
//
// You own the result: pass it to `cuarrow_writable_array_freeze` or to `cuarrow_writable_array_free`.
enum CuarrowStatus cuarrow_writable_array_new(const struct ArrowSchema *schema,
                                              size_t length,
                                              const struct CuarrowContext *ctx,
                                              const struct CuarrowResource *out,
                                              struct CuarrowWritableArray **result);

// Returns the address of the values, which the column owns. For strings, these are the bytes, and the address is null until
// `cuarrow_writable_array_allocate_bytes` has been called.
void *cuarrow_writable_array_values(const struct CuarrowWritableArray *array);

// Returns the address of the `length + 1` offsets of a string or binary column, which the column owns. They are `int32_t`,
// or `int64_t` for the large types. For any other type, the address is null.
void *cuarrow_writable_array_offsets(const struct CuarrowWritableArray *array);

// Gives a string or binary column `size` bytes of zeros on its `out`, for its offsets to point into. Call this once, when you
// know the size. The result is the address of the bytes, which the column owns. After a failure, the column is unchanged.
enum CuarrowStatus cuarrow_writable_array_allocate_bytes(struct CuarrowWritableArray *array, size_t size, void **result);

// Gives a column a validity bitmap on its `out`, in which every row is valid. To make a row null, clear bit `row % 8` of byte
// `row / 8`. The bitmap is padded to whole 64-bit words, so a kernel may write it a word at a time.
//
// Call this once. The column's schema must have `ARROW_FLAG_NULLABLE`. The result is the address of the bitmap, which the
// column owns. After a failure, the column is unchanged.
enum CuarrowStatus cuarrow_writable_array_allocate_validity(struct CuarrowWritableArray *array, void **result);

// Ends the writing, and turns the column into an array with no copy. Whoever reads the array waits for the writes that you
// have queued. Offsets that decrease or point outside the bytes, and text that is not UTF-8, give `CUARROW_INVALID_DATA`.
//
// The call frees `array`. You own the result, and must not write to it.
enum CuarrowStatus cuarrow_writable_array_freeze(struct CuarrowWritableArray *array, struct ArrowDeviceArray *result);

// Frees a column that was not frozen.
void cuarrow_writable_array_free(struct CuarrowWritableArray *array);

// Keeps the rows of an array or a batch at which `mask` is true. The mask is a boolean array with the input's length, and
// a null in it counts as false.
//
// The call borrows `input` and `mask`. You own the result, which has the input's schema.
enum CuarrowStatus cuarrow_filter(const struct ArrowSchema *schema,
                                  const struct ArrowDeviceArray *input,
                                  const struct ArrowSchema *mask_schema,
                                  const struct ArrowDeviceArray *mask,
                                  const struct CuarrowContext *ctx,
                                  const struct CuarrowResource *out,
                                  struct ArrowDeviceArray *result);

// Gives the rows of an array or a batch at `indices`, which are integers of any type. An index that is out of bounds is an
// error. A null index gives a null, so it is an error unless every column's schema has `ARROW_FLAG_NULLABLE`. If a struct's
// own schema has that flag, the struct is taken as an array, and gets a null row.
//
// The call borrows `input` and `indices`. You own the result, which has the input's schema.
enum CuarrowStatus cuarrow_take(const struct ArrowSchema *schema,
                                const struct ArrowDeviceArray *input,
                                const struct ArrowSchema *indices_schema,
                                const struct ArrowDeviceArray *indices,
                                const struct CuarrowContext *ctx,
                                const struct CuarrowResource *out,
                                struct ArrowDeviceArray *result);

// Joins `count` arrays or batches of one schema end to end, and merges their dictionaries. If `count` is 0, the result has
// no rows.
//
// The call borrows `parts`, so they may be plain copies of your structs. You own the result, which has the same schema.
enum CuarrowStatus cuarrow_concat(const struct ArrowSchema *schema,
                                  const struct ArrowDeviceArray *parts,
                                  size_t count,
                                  const struct CuarrowContext *ctx,
                                  const struct CuarrowResource *out,
                                  struct ArrowDeviceArray *result);

// Sorts a batch by `key_count` keys, the first key first, or an array by its own values. Equal rows keep their order. A key
// may have any type that is not nested. NaN comes after every number, in both directions.
//
// The call borrows `input` and `keys`. You own the result, which has the input's schema.
enum CuarrowStatus cuarrow_sort(const struct ArrowSchema *schema,
                                const struct ArrowDeviceArray *input,
                                const struct CuarrowSortKey *keys,
                                size_t key_count,
                                const struct CuarrowContext *ctx,
                                const struct CuarrowResource *out,
                                struct ArrowDeviceArray *result);

// Gives the row numbers that put the input in the order of `cuarrow_sort`, for use with `cuarrow_take`.
//
// The call borrows `input` and `keys`. You own the result, which is an array of `uint32_t` (format "I").
enum CuarrowStatus cuarrow_sort_indices(const struct ArrowSchema *schema,
                                        const struct ArrowDeviceArray *input,
                                        const struct CuarrowSortKey *keys,
                                        size_t key_count,
                                        const struct CuarrowContext *ctx,
                                        const struct CuarrowResource *out,
                                        struct ArrowDeviceArray *result);

// Splits the rows of an array or a batch into `count` parts, from 1 to 2^20, by a hash of their keys. Rows with equal keys go
// to the same part, on any device and in any process, and keep their order.
//
// `keys` is a list of column names that ends in a null pointer. If `keys` itself is null, every column of a batch is a key,
// and an array is its own key.
//
// The call borrows `input` and `keys`. `results` has room for `count` arrays, and you own each. They have the input's
// schema, and may share memory, which is freed when the last of them is released.
enum CuarrowStatus cuarrow_hash_partition(const struct ArrowSchema *schema,
                                          const struct ArrowDeviceArray *input,
                                          const char *const *keys,
                                          size_t count,
                                          const struct CuarrowContext *ctx,
                                          const struct CuarrowResource *out,
                                          struct ArrowDeviceArray *results);

// Gives the column of a batch at `index`, whose schema is `schema->children[index]`. It shares the batch's memory, unless
// the batch is from another library: then it is copied to `out`.
//
// The call borrows `batch`. You own the result, and may release the two in either order.
enum CuarrowStatus cuarrow_batch_column(const struct ArrowSchema *schema,
                                        const struct ArrowDeviceArray *batch,
                                        size_t index,
                                        const struct CuarrowContext *ctx,
                                        const struct CuarrowResource *out,
                                        struct ArrowDeviceArray *result);

// Makes a function of one row. `inputs` is a struct schema, whose children give the name and the type of each input.
// `source` is an expression, or statements that `return` the value. If `output` is a string, binary or list type, `source`
// is statements that call `out.push`. A row is null if any input is null, and the source is then not run.
//
// The source is trusted as your own code is. It is compiled when it is first called: by NVRTC for a GPU, and by the system's
// C++ compiler for the host device.
//
// The call copies its arguments. You own the result: free it with `cuarrow_elementwise_free`.
enum CuarrowStatus cuarrow_elementwise_new(const struct ArrowSchema *inputs,
                                           const char *source,
                                           const struct ArrowSchema *output,
                                           struct CuarrowElementwise **result);

// Checks that the source compiles for a GPU of this compute capability, such as 90. This needs NVRTC, but no GPU.
enum CuarrowStatus cuarrow_elementwise_check(const struct CuarrowElementwise *function, uint32_t compute_capability);

// Runs the function on each row. There is one operand for each input, in order. At least one is not a scalar, and all of
// those have the same length. If the source does not compile, the error has the compiler's messages.
//
// The call borrows the operands. You own the result, which has the function's output type.
enum CuarrowStatus cuarrow_elementwise_call(const struct CuarrowElementwise *function,
                                            const struct CuarrowOperand *operands,
                                            size_t count,
                                            const struct CuarrowContext *ctx,
                                            const struct CuarrowResource *out,
                                            struct ArrowDeviceArray *result);

// Frees a function. The arrays that it made stay valid.
void cuarrow_elementwise_free(struct CuarrowElementwise *function);

// Checks that an operation keeps the resource contract:
//
// 1. Every temporary has been freed when the operation returns.
// 2. The result holds every allocation that was taken from `out`.
// 3. Every buffer of the result lies on `out`, or existed before the call.
// 4. The calling thread took no memory from any other resource.
// 5. With each allocation failing in turn, the operation returns `CUARROW_OUT_OF_MEMORY` or succeeds, and leaks nothing.
//
// The check calls `operation` with `state` on this thread: once, and then once more for each allocation that it made. Each
// call gets a new context and a new `out` on `device`, and writes `result_count` arrays that have the type `schema`. The
// report calls the operation `name`.
//
// `CUARROW_OK` means that the check ran, and the verdict is in `result->broken_rule`. You own `result->text`. If the
// operation fails although it has all the memory that it asks for, the check fails with the operation's status.
enum CuarrowStatus cuarrow_check_resource_contract(const struct CuarrowDevice *device,
                                                   const char *name,
                                                   CuarrowOperation operation,
                                                   void *state,
                                                   const struct ArrowSchema *schema,
                                                   size_t result_count,
                                                   struct CuarrowContractReport *result);

// Starts a server at the socket `path`. Tables that are not on a pool will be copied to `out`. You own the result: free it
// with `cuarrow_server_free`.
enum CuarrowStatus cuarrow_server_bind(const char *path,
                                       const struct CuarrowContext *ctx,
                                       const struct CuarrowResource *out,
                                       struct CuarrowServer **result);

// Starts a server as `cuarrow_server_bind` does. The call copies `options`, which may be null.
enum CuarrowStatus cuarrow_server_bind_with_options(const char *path,
                                                    const struct CuarrowServerOptions *options,
                                                    const struct CuarrowContext *ctx,
                                                    const struct CuarrowResource *out,
                                                    struct CuarrowServer **result);

// Offers a table, in place of any that has this name. The call moves the `count` batches.
//
// The result is a ticket: a string with which another process opens this version of the table. You own it: free it with
// `cuarrow_string_free`.
enum CuarrowStatus cuarrow_server_put(const struct CuarrowServer *server,
                                      const char *name,
                                      const struct ArrowSchema *schema,
                                      struct ArrowDeviceArray *batches,
                                      size_t count,
                                      char **result);

// Removes a table. Its memory is freed when its last reader has released its batches.
enum CuarrowStatus cuarrow_server_remove(const struct CuarrowServer *server, const char *name);

// Stops and frees a server, and aborts the reads under way. The batches that readers have received stay valid.
void cuarrow_server_free(struct CuarrowServer *server);

// Makes a client of the server at the socket `path`. It connects at its first request, which fails if the server is not up,
// unless `wait_for_server` is not zero. The timeout limits each wait for the server. `label`, which may be null, names the
// client in the server's status.
//
// You own the result: free it with `cuarrow_client_free`.
enum CuarrowStatus cuarrow_client_new(const char *path,
                                      const char *label,
                                      int64_t timeout_ms,
                                      int wait_for_server,
                                      struct CuarrowClient **result);

// Lists the server's tables, which needs no GPU. You own the result: free it with `cuarrow_table_list_free`.
enum CuarrowStatus cuarrow_client_list(const struct CuarrowClient *client, struct CuarrowTableList **result);

// Returns the number of tables in a list.
size_t cuarrow_table_list_count(const struct CuarrowTableList *list);

// Returns the table at `index`, or null if the list is shorter. The list owns the result.
const struct CuarrowTableInfo *cuarrow_table_list_get(const struct CuarrowTableList *list, size_t index);

// Frees a list, with its entries and their strings.
void cuarrow_table_list_free(struct CuarrowTableList *list);

// Reads the table that has this name now. The call copies `options`, which may be null. The client's timeout also limits
// each `get_next`.
//
// Copies, if there are any, go to `out`, or to the device's default pool if `out` is null. `ctx` may be null too: the batches
// are then ready for any stream.
//
// You own the stream, and each schema and batch that it gives: call their `release`, in any order. A batch that is not a
// copy lies in the server's memory, which you must not write.
enum CuarrowStatus cuarrow_client_read(const struct CuarrowClient *client,
                                       const char *name,
                                       const struct CuarrowReadOptions *options,
                                       const struct CuarrowContext *ctx,
                                       const struct CuarrowResource *out,
                                       struct ArrowDeviceArrayStream *result);

// Reads a ticket's table from the client's server, as `cuarrow_client_read` does. If the table has been replaced or
// removed, the call fails with `CUARROW_NOT_FOUND`. So workers that share a ticket always read the same version.
enum CuarrowStatus cuarrow_client_read_ticket(const struct CuarrowClient *client,
                                              const char *ticket,
                                              const struct CuarrowReadOptions *options,
                                              const struct CuarrowContext *ctx,
                                              const struct CuarrowResource *out,
                                              struct ArrowDeviceArrayStream *result);

// Puts a table on a server that allows changes, in place of any that has this name. The server copies the table on its
// device, so this process may then exit. Batches that are not on a pool are first copied to `out`.
//
// The call moves the `count` batches. The result is the table's ticket, which you own: free it with `cuarrow_string_free`.
enum CuarrowStatus cuarrow_client_put(const struct CuarrowClient *client,
                                      const char *name,
                                      const struct ArrowSchema *schema,
                                      struct ArrowDeviceArray *batches,
                                      size_t count,
                                      const struct CuarrowContext *ctx,
                                      const struct CuarrowResource *out,
                                      char **result);

// Removes a table from a server that allows changes. The batches that readers have received stay valid.
enum CuarrowStatus cuarrow_client_remove(const struct CuarrowClient *client, const char *name);

// Frees a client. Its streams and their batches stay valid.
void cuarrow_client_free(struct CuarrowClient *client);

// Reads a ticket's table with no client, from the socket that the ticket names. `columns`, `shard` and `shards` are as in
// `CuarrowReadOptions`, except that `shards` cannot be 0: for every batch, pass 0 and 1. `label` and `ctx` may be null.
//
// You own the stream and its batches, as with `cuarrow_client_read`.
enum CuarrowStatus cuarrow_ticket_open(const char *ticket,
                                       const char *const *columns,
                                       size_t shard,
                                       size_t shards,
                                       const char *label,
                                       int64_t timeout_ms,
                                       const struct CuarrowContext *ctx,
                                       struct ArrowDeviceArrayStream *result);

// Listens at `path`, replacing the socket of a listener that has died. You own the result: free it with
// `cuarrow_listener_free`.
enum CuarrowStatus cuarrow_listener_bind(const char *path, struct CuarrowListener **result);

// Waits for a receiver's request. You own the result: pass it to `cuarrow_request_reply` or to `cuarrow_request_reject`.
enum CuarrowStatus cuarrow_listener_accept(struct CuarrowListener *listener,
                                           int64_t timeout_ms,
                                           struct CuarrowRequest **result);

// Frees a listener, and removes its socket. Its requests and senders stay valid.
void cuarrow_listener_free(struct CuarrowListener *listener);

// Returns the bytes that the receiver sent with its request, and writes their number to `size`. The request owns the bytes.
const uint8_t *cuarrow_request_body(const struct CuarrowRequest *request, size_t *size);

// Starts a stream of batches. Buffers that are not on a pool will be copied to `out`.
//
// The call frees `request`. You own the result: pass it to `cuarrow_sender_finish` or to `cuarrow_sender_abort`.
enum CuarrowStatus cuarrow_request_reply(struct CuarrowRequest *request,
                                         const struct ArrowSchema *schema,
                                         const struct CuarrowContext *ctx,
                                         const struct CuarrowResource *out,
                                         struct CuarrowSender **result);

// Refuses a request, and tells the receiver the reason. The call frees `request`.
enum CuarrowStatus cuarrow_request_reject(struct CuarrowRequest *request, const char *reason);

// Queues a batch, which goes out once its writes have finished. The call waits while 16 batches are undelivered. It waits for
// the device only if it has to copy the batch, or to read the sizes of strings that another library made. It writes the size
// of any copy to `bytes_copied`, which may be null.
//
// The call moves `batch`, except after a timeout: then you still own it, and may send it again.
enum CuarrowStatus cuarrow_sender_send(struct CuarrowSender *sender,
                                       struct ArrowDeviceArray *batch,
                                       int64_t timeout_ms,
                                       size_t *bytes_copied);

// Ends the stream, and waits until every batch has gone out. The process may then exit. The call frees `sender`.
enum CuarrowStatus cuarrow_sender_finish(struct CuarrowSender *sender, int64_t timeout_ms);

// Ends the stream as `cuarrow_sender_finish` does, but after the last batch the receiver gets an error with `reason`. The call
// frees `sender`.
enum CuarrowStatus cuarrow_sender_abort(struct CuarrowSender *sender, const char *reason, int64_t timeout_ms);

// Asks the listener at `path` for a stream. `request` is any bytes that tell the sender what you want, and `label` tells it
// who is asking. Both may be null. The timeout also limits each `get_next`. `ctx` may be null: the batches are then ready for
// any stream, on whichever device the sender has.
//
// You own the stream, and each schema and batch that it gives: call their `release`, in any order. The batches lie in the
// sender's memory, which you must not write. Releasing a column gives its memory back to the sender.
enum CuarrowStatus cuarrow_connect(const char *path,
                                   const uint8_t *request,
                                   size_t request_size,
                                   const char *label,
                                   int64_t timeout_ms,
                                   const struct CuarrowContext *ctx,
                                   struct ArrowDeviceArrayStream *result);

// Copies a schema and batches into one allocation from `out`, as an Arrow IPC stream. `out` must be from `cuarrow_direct_new`.
//
// The call moves the `count` batches. You own the result: free it with `cuarrow_export_free`.
enum CuarrowStatus cuarrow_handle_export(const struct ArrowSchema *schema,
                                         struct ArrowDeviceArray *batches,
                                         size_t count,
                                         const struct CuarrowContext *ctx,
                                         const struct CuarrowResource *out,
                                         struct CuarrowExport **result);

// Exports one batch with no schema before it, as Arrow C++'s `cuda::ReadRecordBatch` expects. `out` must be from
// `cuarrow_direct_new`.
//
// The call moves `batch`. You own the result: free it with `cuarrow_export_free`.
enum CuarrowStatus cuarrow_handle_export_batch(const struct ArrowSchema *schema,
                                               struct ArrowDeviceArray *batch,
                                               const struct CuarrowContext *ctx,
                                               const struct CuarrowResource *out,
                                               struct CuarrowExport **result);

// Returns the CUDA IPC handle as Arrow C++ serialises it, and writes its size to `size`. The export owns the bytes.
const uint8_t *cuarrow_export_handle_bytes(const struct CuarrowExport *exported, size_t *size);

// Frees an export and its memory. Every process that opened its handle must have released the batches.
void cuarrow_export_free(struct CuarrowExport *exported);

// Reads the batches behind a CUDA IPC handle, with no copy. `schema` is null, unless the bytes have no schema of their own.
// Only dictionaries that grow take memory from `out`.
//
// You own the stream and its batches, but the exporter still owns their memory. It must keep the bytes unchanged until you have
// released them all, and the context's stream has finished with them.
enum CuarrowStatus cuarrow_handle_open(const uint8_t *handle,
                                       size_t handle_size,
                                       const struct ArrowSchema *schema,
                                       const struct CuarrowContext *ctx,
                                       const struct CuarrowResource *out,
                                       struct ArrowDeviceArrayStream *result);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* CUARROW_H */
