// cuarrow: Apache Arrow tables in GPU memory. Generated from the library's source; do not edit.
//
// - A call that fails returns a code, leaves `result` alone, and sets `cuarrow_last_error`. `result` must not be an input.
// - A stream fails with EPIPE if its sender has gone, ECANCELED if it aborted, EPROTO, ENODEV if the card has failed,
//   ENOMEM, EINVAL, ENOSYS, EIO, or ETIMEDOUT, which alone can be tried again.
// - A schema is only borrowed. A batch is a struct array. Arrays must have the type that their schema gives, and their
//   buffers must not change until they are released, which may happen on a background thread.
// - A call that moves an array, or frees an object, does so even when it fails.
// - An array that a call returns has been validated, and is ready for any stream. If the context is on a stream of yours, it
//   is ready for that one, and for others after its `sync_event`, if that is not null. It may be released while the
//   context's stream still has work on it; other streams must have finished. On the host device it is in CPU memory.
// - Objects can be freed in any order, and freeing null does nothing. Threads may share what is passed as const.
// - A negative timeout is no limit.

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

// What a call came to. Later versions may add codes.
typedef enum CuarrowStatus {
  // It succeeded.
  CUARROW_OK = 0,
  // A fault in cuarrow, or an error that has no code here.
  CUARROW_INTERNAL = 1,
  // An argument is null, out of range, or does not fit the others.
  CUARROW_INVALID_ARGUMENT = 2,
  // Arrow data is malformed.
  CUARROW_INVALID_DATA = 3,
  // A resource could not supply the memory.
  CUARROW_OUT_OF_MEMORY = 4,
  // The device, the system or cuarrow cannot do this.
  CUARROW_UNSUPPORTED = 5,
  // There is no driver or no such card, or the driver is too old.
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

// A stream, and a resource for temporaries.
typedef struct CuarrowContext CuarrowContext;

// A CUDA card, or the host, which runs the same calls on ordinary memory.
typedef struct CuarrowDevice CuarrowDevice;

// Arrow IPC bytes on a card, which other processes open by a CUDA IPC handle.
typedef struct CuarrowExport CuarrowExport;

// A Unix socket on which receivers ask for streams.
typedef struct CuarrowListener CuarrowListener;

// A receiver that is waiting for its answer.
typedef struct CuarrowRequest CuarrowRequest;

// A source of memory.
typedef struct CuarrowResource CuarrowResource;

// Sends batches to one receiver.
typedef struct CuarrowSender CuarrowSender;

// Offers named tables to other processes, from threads of its own.
typedef struct CuarrowServer CuarrowServer;

// A column that you fill by address.
typedef struct CuarrowWritableArray CuarrowWritableArray;

// An allocator of your own, of the device's memory. Any thread may call it, and several at once.
//
// The card's primary context is current, and `stream` is a `CUstream`. On the host device it is null, and memory is idle when it comes back.
typedef struct CuarrowCallbacks {
  // Passed to each function.
  void *state;
  // Returns memory that is usable in order on `stream`, or null if there is none. `alignment` is at least 256.
  void *(*allocate)(void *state, size_t size, size_t alignment, void *stream);
  // Takes memory back. Work that is already on `stream` may still be using it.
  void (*deallocate)(void *state, void *memory, size_t size, void *stream);
  // Called last, when all memory has come back. May be null.
  void (*destroy)(void *state);
  // Must be zeros.
  size_t reserved[4];
} CuarrowCallbacks;

// What has gone through statistics: now, at most, and in all.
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
  // Taken from the device, in use or not.
  size_t reserved_bytes;
  // Allocated and not yet freed.
  size_t live_bytes;
  // Allocations not yet freed.
  size_t live_count;
  // Live bytes that other processes hold.
  size_t leased_bytes;
  // Room for later figures.
  size_t reserved[8];
} CuarrowMemoryReport;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Validates an array or a batch in CPU memory, and copies it to `out`. Moves `array`.
enum CuarrowStatus cuarrow_upload(const struct ArrowSchema *schema,
                                  struct ArrowArray *array,
                                  const struct CuarrowContext *ctx,
                                  const struct CuarrowResource *out,
                                  struct ArrowDeviceArray *result);

// Copies an array or a batch to CPU memory, waits for it, and validates it. Moves `array`.
enum CuarrowStatus cuarrow_download(const struct ArrowSchema *schema,
                                    struct ArrowDeviceArray *array,
                                    const struct CuarrowContext *ctx,
                                    struct ArrowArray *result);

// Makes a second array over the same memory, so that one can be moved into a call and the other kept. `array` is
// replaced by an equal one, or released on a failure.
enum CuarrowStatus cuarrow_array_clone(const struct ArrowSchema *schema,
                                       struct ArrowDeviceArray *array,
                                       const struct CuarrowContext *ctx,
                                       struct ArrowDeviceArray *result);

// Checks offsets, keys, views and text on the device, which on a GPU needs NVRTC. Every array that this library returns
// has been checked, so this is for those of other libraries. `array` is replaced by an equal one, or released on a failure.
enum CuarrowStatus cuarrow_validate(const struct ArrowSchema *schema,
                                    struct ArrowDeviceArray *array,
                                    const struct CuarrowContext *ctx);

// Makes a batch of one column for each of the schema's fields, with no copy. Moves the `count` columns.
enum CuarrowStatus cuarrow_batch_from_columns(const struct ArrowSchema *schema,
                                              struct ArrowDeviceArray *columns,
                                              size_t count,
                                              const struct CuarrowContext *ctx,
                                              struct ArrowDeviceArray *result);

// Allocates a column of zeros on `out`, with no nulls. Its type has a fixed width, or is fixed-size lists of such a type.
enum CuarrowStatus cuarrow_writable_array_new(const struct ArrowSchema *schema,
                                              size_t length,
                                              const struct CuarrowContext *ctx,
                                              const struct CuarrowResource *out,
                                              struct CuarrowWritableArray **result);

// The address of the values. Write them on the context's stream, or on the host device from the CPU.
void *cuarrow_writable_array_values(const struct CuarrowWritableArray *array);

// Ends the writing, and frees `array`. Whoever reads the result waits for the writes that have been queued.
enum CuarrowStatus cuarrow_writable_array_freeze(struct CuarrowWritableArray *array, struct ArrowDeviceArray *result);

// Frees a column that was not frozen.
void cuarrow_writable_array_free(struct CuarrowWritableArray *array);

// Makes a resource that calls your functions. Its memory is copied to be sent. After a failure, none is ever called.
enum CuarrowStatus cuarrow_resource_from_callbacks(const struct CuarrowDevice *device,
                                                   struct CuarrowCallbacks callbacks,
                                                   struct CuarrowResource **result);

// Listens at `path`, replacing the socket of a listener that has died.
enum CuarrowStatus cuarrow_listener_bind(const char *path, struct CuarrowListener **result);

// Waits for a receiver's request.
enum CuarrowStatus cuarrow_listener_accept(struct CuarrowListener *listener,
                                           int64_t timeout_ms,
                                           struct CuarrowRequest **result);

// Stops listening, and removes the socket.
void cuarrow_listener_free(struct CuarrowListener *listener);

// What the receiver asked for, valid until the request is answered. Its size goes to `size`.
const uint8_t *cuarrow_request_body(const struct CuarrowRequest *request, size_t *size);

// Starts a stream of batches, and frees `request`. Buffers that are not on a pool will be copied to `out`.
enum CuarrowStatus cuarrow_request_reply(struct CuarrowRequest *request,
                                         const struct ArrowSchema *schema,
                                         const struct CuarrowContext *ctx,
                                         const struct CuarrowResource *out,
                                         struct CuarrowSender **result);

// Refuses a request, and frees it.
enum CuarrowStatus cuarrow_request_reject(struct CuarrowRequest *request, const char *reason);

// Queues a batch, which goes out once it has been written. This waits while 16 are undelivered, and for the device
// only if it has to copy the batch, or to read the sizes of strings that another library made.
// Moves `batch`, except after a timeout. `bytes_copied` may be null.
enum CuarrowStatus cuarrow_sender_send(struct CuarrowSender *sender,
                                       struct ArrowDeviceArray *batch,
                                       int64_t timeout_ms,
                                       size_t *bytes_copied);

// Ends the stream cleanly, waits until every batch has gone out, and frees `sender`. The process may then exit.
enum CuarrowStatus cuarrow_sender_finish(struct CuarrowSender *sender, int64_t timeout_ms);

// As `cuarrow_sender_finish`, but after the last batch the receiver gets an error with `reason`.
enum CuarrowStatus cuarrow_sender_abort(struct CuarrowSender *sender, const char *reason, int64_t timeout_ms);

// Asks the listener at `path` for a stream. Its batches lie in the sender's memory, which cannot be written, and
// releasing a column hands that back. `label`, which may be null, tells the sender who is asking.
//
// The timeout also limits each `get_next`, which returns `ETIMEDOUT` and can be called again. `ctx` may be null: the
// batches are then ready for any stream, on whichever device the sender has.
enum CuarrowStatus cuarrow_connect(const char *path,
                                   const uint8_t *request,
                                   size_t request_size,
                                   const char *label,
                                   int64_t timeout_ms,
                                   const struct CuarrowContext *ctx,
                                   struct ArrowDeviceArrayStream *result);

// Opens the device with this name: "cuda:N", "host", or "auto" for cuda:0 if that works and otherwise the host.
enum CuarrowStatus cuarrow_device_open(const char *name, struct CuarrowDevice **result);

// The CUDA ordinal, or -1 for the host.
int64_t cuarrow_device_cuda_ordinal(const struct CuarrowDevice *device);

// Frees a device's handle.
void cuarrow_device_free(struct CuarrowDevice *device);

// Makes a context with a new stream. `temp` may be null, for the device's default pool.
enum CuarrowStatus cuarrow_context_new(const struct CuarrowDevice *device,
                                       const struct CuarrowResource *temp,
                                       struct CuarrowContext **result);

// Makes a context on your `CUstream`, which is the legacy default stream if it is null. The stream must last
// until `release` is called with `owner`, on any thread, once nothing that was made with the context is left: that may be
// when another process lets go. `release` may be null, and is called after a failure too.
enum CuarrowStatus cuarrow_context_on_stream(const struct CuarrowDevice *device,
                                             void *stream,
                                             void *owner,
                                             void (*release)(void *owner),
                                             const struct CuarrowResource *temp,
                                             struct CuarrowContext **result);

// The context's `CUstream`, or null on the host device.
void *cuarrow_context_stream(const struct CuarrowContext *ctx);

// Waits for the work that is on the context's stream.
enum CuarrowStatus cuarrow_context_synchronize(const struct CuarrowContext *ctx);

// Frees a context's handle. Its work goes on.
void cuarrow_context_free(struct CuarrowContext *ctx);

// Copies a schema and batches into one allocation from `out`, as an Arrow IPC stream. `out` is from
// `cuarrow_direct_new`. Moves the `count` batches.
enum CuarrowStatus cuarrow_handle_export(const struct ArrowSchema *schema,
                                         struct ArrowDeviceArray *batches,
                                         size_t count,
                                         const struct CuarrowContext *ctx,
                                         const struct CuarrowResource *out,
                                         struct CuarrowExport **result);

// As `cuarrow_handle_export`, for one batch with no schema before it, as Arrow C++'s `cuda::ReadRecordBatch` expects.
enum CuarrowStatus cuarrow_handle_export_batch(const struct ArrowSchema *schema,
                                               struct ArrowDeviceArray *batch,
                                               const struct CuarrowContext *ctx,
                                               const struct CuarrowResource *out,
                                               struct CuarrowExport **result);

// The handle as Arrow C++ serialises it, valid until the export is freed. Its size goes to `size`.
const uint8_t *cuarrow_export_handle_bytes(const struct CuarrowExport *exported, size_t *size);

// Frees the bytes. Every process that opened them must have let go.
void cuarrow_export_free(struct CuarrowExport *exported);

// Reads the batches behind a handle, with no copy. The exporter must keep the bytes unchanged until the stream and its
// batches have been released, and the context's stream has finished with them.
//
// `schema` is null, unless the bytes have none. Only dictionaries that grow take memory from `out`.
enum CuarrowStatus cuarrow_handle_open(const uint8_t *handle,
                                       size_t handle_size,
                                       const struct ArrowSchema *schema,
                                       const struct CuarrowContext *ctx,
                                       const struct CuarrowResource *out,
                                       struct ArrowDeviceArrayStream *result);

// Makes a pool, whose memory can be sent without a copy. A `limit` of 0 lets it grow to the size of the device.
enum CuarrowStatus cuarrow_pool_new(const struct CuarrowDevice *device, size_t limit, struct CuarrowResource **result);

// Gives a pool's unused memory back to the device. `bytes_freed` may be null.
enum CuarrowStatus cuarrow_pool_trim(const struct CuarrowResource *pool, size_t *bytes_freed);

// Makes the resource that calls `cuMemAlloc` for each allocation, as CUDA IPC handles need.
enum CuarrowStatus cuarrow_direct_new(const struct CuarrowDevice *device, struct CuarrowResource **result);

// Makes a resource that counts what it passes on to `upstream`.
enum CuarrowStatus cuarrow_statistics_new(const struct CuarrowResource *upstream, struct CuarrowResource **result);

// Reads the counts.
enum CuarrowStatus cuarrow_statistics_usage(const struct CuarrowResource *statistics, struct CuarrowUsage *result);

// Reads what a resource holds. Fails for one made of callbacks, which keeps no count.
enum CuarrowStatus cuarrow_resource_report(const struct CuarrowResource *resource, struct CuarrowMemoryReport *result);

// Frees a resource's handle. The resource lasts until its memory has come back.
void cuarrow_resource_free(struct CuarrowResource *resource);

// The message of this thread's last failure, valid until its next. Never null.
const char *cuarrow_last_error(void);

// Starts serving at `path`. Tables that are not on a pool will be copied to `out`.
enum CuarrowStatus cuarrow_server_bind(const char *path,
                                       const struct CuarrowContext *ctx,
                                       const struct CuarrowResource *out,
                                       struct CuarrowServer **result);

// Offers a table, in place of any that has this name. Moves the `count` batches. The result is a ticket, which another
// process opens: free it with `cuarrow_string_free`.
enum CuarrowStatus cuarrow_server_put(const struct CuarrowServer *server,
                                      const char *name,
                                      const struct ArrowSchema *schema,
                                      struct ArrowDeviceArray *batches,
                                      size_t count,
                                      char **result);

// Withdraws a table. Its memory returns when its last reader lets go.
enum CuarrowStatus cuarrow_server_remove(const struct CuarrowServer *server, const char *name);

// Stops serving, and aborts the reads under way. What they have received stays readable.
void cuarrow_server_free(struct CuarrowServer *server);

// Reads a ticket's table, as `cuarrow_connect` does a stream: batches `shard`, `shard + shards` and so on. For all of
// them, pass 0 and 1. `columns` is a list of names that ends in a null, or is null for every column.
enum CuarrowStatus cuarrow_ticket_open(const char *ticket,
                                       const char *const *columns,
                                       size_t shard,
                                       size_t shards,
                                       const char *label,
                                       int64_t timeout_ms,
                                       const struct CuarrowContext *ctx,
                                       struct ArrowDeviceArrayStream *result);

// Frees a string that this library made.
void cuarrow_string_free(char *string);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* CUARROW_H */
