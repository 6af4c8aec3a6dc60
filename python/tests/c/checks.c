// The C library's promises. usage: checks NAME DEVICE FOLDER
#define _GNU_SOURCE
#include <cuarrow.h>
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(holds) \
  if (!(holds)) fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #holds, cuarrow_last_error()), exit(1)
#define OK(call) CHECK((call) == CUARROW_OK)
#define FAILS(call, code, words) CHECK((call) == (code) && strstr(cuarrow_last_error(), words))

static const char *device_name;
static CuarrowDevice *device;
static CuarrowContext *ctx;
static CuarrowResource *pool, *out;
static int released;

static void release_schema(struct ArrowSchema *schema) { schema->release = NULL; }
static void release_array(struct ArrowArray *array) { array->release = NULL, released++; }

static struct ArrowSchema field = {.format = "i", .name = "n", .release = release_schema}, *fields[] = {&field};
static struct ArrowSchema schema = {.format = "+s", .n_children = 1, .children = fields, .release = release_schema};

static struct ArrowArray five_six_seven(void) {
  static const int32_t values[] = {5, 6, 7};
  static const void *buffers[] = {NULL, values};
  return (struct ArrowArray){.length = 3, .n_buffers = 2, .buffers = buffers, .release = release_array};
}

static struct ArrowDeviceArray batch_on(CuarrowResource *resource) {
  struct ArrowArray host = five_six_seven();
  struct ArrowDeviceArray column, batch;
  OK(cuarrow_upload(&field, &host, ctx, resource, &column));
  OK(cuarrow_batch_from_columns(&schema, &column, 1, ctx, &batch));
  CHECK(!host.release && !column.array.release && batch.device_id == cuarrow_device_cuda_ordinal(device));
  return batch;
}

static void expect_values(struct ArrowDeviceArray *batch) {
  struct ArrowArray host;
  OK(cuarrow_download(&schema, batch, ctx, &host));
  CHECK(host.length == 3 && !memcmp(host.children[0]->buffers[1], five_six_seven().buffers[1], 12));
  host.release(&host);
}

static void expect_stream(struct ArrowDeviceArrayStream *stream, int batches) {
  struct ArrowDeviceArray batch;
  for (; batches > 0; batches--) {
    CHECK(stream->get_next(stream, &batch) == 0);
    expect_values(&batch);
  }
  CHECK(stream->get_next(stream, &batch) == 0 && !batch.array.release);
  stream->release(stream);
}

static void await_live(size_t bytes) {
  CuarrowUsage usage;
  for (int turn = 0; turn < 2000; turn++, usleep(5000)) {
    OK(cuarrow_statistics_usage(out, &usage));
    if (usage.current_bytes == bytes) return;
  }
  CHECK(usage.current_bytes == bytes);
}

static void errors(void) {
  CuarrowDevice *other = NULL;
  CuarrowResource *tiny;
  CuarrowWritableArray *column;
  struct ArrowDeviceArray result;
  struct ArrowDeviceArrayStream stream;
  FAILS(cuarrow_device_open("tpu", &other), CUARROW_INVALID_ARGUMENT, "is not a device");
  FAILS(cuarrow_device_open("cuda:99", &other), CUARROW_DEVICE_UNAVAILABLE, "cuda:99");
  FAILS(cuarrow_device_open(NULL, &other), CUARROW_INVALID_ARGUMENT, "`name` is null");
  FAILS(cuarrow_pool_new(device, 0, NULL), CUARROW_INVALID_ARGUMENT, "`result` is null");
  FAILS(cuarrow_pool_trim(out, NULL), CUARROW_INVALID_ARGUMENT, "not a pool");
  FAILS(cuarrow_connect("nobody", NULL, 0, NULL, 0, ctx, &stream), CUARROW_TIMED_OUT, "timed out");
  FAILS(cuarrow_connect("nobody", NULL, 0, NULL, -1, ctx, &stream), CUARROW_IO, "nobody");
  FAILS(cuarrow_connect("nobody", NULL, 0, "\xff", -1, ctx, &stream), CUARROW_INVALID_ARGUMENT, "`label` is not UTF-8");
  FAILS(cuarrow_ticket_open("x", NULL, 0, 1, NULL, -1, ctx, &stream), CUARROW_INVALID_ARGUMENT, "not a ticket");
  CHECK(other == NULL);
  OK(cuarrow_pool_new(device, 1024, &tiny));
  FAILS(cuarrow_writable_array_new(&field, 1000, ctx, tiny, &column), CUARROW_OUT_OF_MEMORY, "limit 1 KiB");
  cuarrow_resource_free(tiny), cuarrow_resource_free(NULL);

  struct ArrowSchema bad[] = {{.format = "?", .release = release_schema}, {.format = "+l", .release = release_schema}};
  for (int index = 0; index < 2; index++) {
    struct ArrowArray host = five_six_seven();
    FAILS(cuarrow_upload(&bad[index], &host, ctx, out, &result), CUARROW_INVALID_DATA, "the schema");
    CHECK(released == index + 1);
  }
}

static int live, destroyed, misalign;

static void *driver(const char *name) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); }

static void *allocate(void *state, size_t size, size_t alignment, void *stream) {
  char *memory = NULL;
  if (state != &live || size > 1000) return NULL;
  if (stream) {
    CHECK(((int (*)(char **, size_t))driver("cuMemAlloc_v2"))(&memory, 2048) == 0);
  } else {
    memory = aligned_alloc(alignment, 2048);
  }
  return live++, memory + misalign;
}

static void deallocate(void *state, void *memory, size_t size, void *stream) {
  (void)state, (void)size, live--;
  if (!stream) return free((char *)memory - misalign);
  CHECK(((int (*)(void *))driver("cuStreamSynchronize"))(stream) == 0);
  CHECK(((int (*)(char *))driver("cuMemFree_v2"))((char *)memory - misalign) == 0);
}

static void destroy(void *state) { destroyed += state == &live; }

static void callbacks(void) {
  CuarrowResource *own;
  CuarrowWritableArray *column;
  OK(cuarrow_resource_from_callbacks(device, (CuarrowCallbacks){&live, allocate, deallocate, destroy, {0}}, &own));
  FAILS(cuarrow_writable_array_new(&field, 1000, ctx, own, &column), CUARROW_OUT_OF_MEMORY, "returned null");
  misalign = 8;
  FAILS(cuarrow_writable_array_new(&field, 1, ctx, own, &column), CUARROW_INVALID_ARGUMENT, "not aligned");
  misalign = 0;
  struct ArrowDeviceArray batch = batch_on(own);
  cuarrow_resource_free(own);
  CHECK(live == 1 && destroyed == 0);
  expect_values(&batch);
  CHECK(live == 0 && destroyed == 1);
}

static void writable(void) {
  CuarrowWritableArray *column;
  struct ArrowDeviceArray frozen, batch;
  OK(cuarrow_writable_array_new(&field, 3, ctx, out, &column));
  void *values = cuarrow_writable_array_values(column);
  if (cuarrow_device_cuda_ordinal(device) < 0) {
    memcpy(values, five_six_seven().buffers[1], 12);
  } else {
    // The driver needs a current context, which cuarrow does not leave behind.
    void *primary;
    CHECK(((int (*)(void **, int))driver("cuDevicePrimaryCtxRetain"))(&primary, cuarrow_device_cuda_ordinal(device)) == 0);
    CHECK(((int (*)(void *))driver("cuCtxSetCurrent"))(primary) == 0);
    int (*copy)(void *, const void *, size_t, void *) = driver("cuMemcpyHtoDAsync_v2");
    CHECK(copy(values, five_six_seven().buffers[1], 12, cuarrow_context_stream(ctx)) == 0);
  }
  OK(cuarrow_writable_array_freeze(column, &frozen));
  CHECK(frozen.array.buffers[1] == values && frozen.array.null_count == 0);
  OK(cuarrow_batch_from_columns(&schema, &frozen, 1, ctx, &batch));
  await_live(12);
  expect_values(&batch);
}

static void borrowed_stream(void) {
  CuarrowContext *own = ctx;
  if (cuarrow_device_cuda_ordinal(device) < 0) {
    FAILS(cuarrow_context_on_stream(device, NULL, &live, destroy, NULL, &ctx), CUARROW_UNSUPPORTED, "no raw streams");
  } else {
    OK(cuarrow_context_on_stream(device, cuarrow_context_stream(own), &live, destroy, NULL, &ctx));
    struct ArrowDeviceArray batch = batch_on(out);
    cuarrow_context_free(ctx), ctx = own;
    CHECK(destroyed == 0);
    FAILS(cuarrow_upload(&schema, &batch.array, ctx, out, &(struct ArrowDeviceArray){0}), CUARROW_DEVICE_MISMATCH, "is on cuda");
  }
  CHECK(destroyed == 1);
}

static void validation(void) {
  struct ArrowSchema words = {.format = "u", .release = release_schema};
  struct ArrowSchema bytes = {.format = "z", .release = release_schema};
  const void *buffers[] = {NULL, (int32_t[]){0, 1}, "\xff"};
  struct ArrowArray host = {.length = 1, .n_buffers = 3, .buffers = buffers, .release = release_array};
  struct ArrowDeviceArray column;
  OK(cuarrow_upload(&bytes, &host, ctx, out, &column));
  OK(cuarrow_validate(&bytes, &column, ctx));
  CHECK(cuarrow_validate(&words, &column, ctx) == CUARROW_INVALID_DATA && !column.array.release);
}

static void tickets(void) {
  CuarrowServer *server;
  CuarrowMemoryReport report;
  struct ArrowDeviceArray batches[3] = {batch_on(out), batch_on(out)};
  struct ArrowDeviceArrayStream stream;
  char *ticket;
  OK(cuarrow_array_clone(&schema, &batches[1], ctx, &batches[2]));
  OK(cuarrow_server_bind("tables", ctx, out, &server));
  OK(cuarrow_server_put(server, "t", &schema, batches, 3, &ticket));
  OK(cuarrow_resource_report(pool, &report));
  CHECK(report.live_count == 2);
  OK(cuarrow_ticket_open(ticket, NULL, 0, 2, NULL, 10000, NULL, &stream));
  expect_stream(&stream, 2);
  OK(cuarrow_ticket_open(ticket, (const char *[]){field.name, NULL}, 1, 2, "checks", 10000, ctx, &stream));
  expect_stream(&stream, 1);
  const char *names[] = {field.name, "absent", NULL};
  FAILS(cuarrow_ticket_open(ticket, names, 0, 1, NULL, 10000, ctx, &stream), CUARROW_REJECTED, "no column \"absent\"");
  OK(cuarrow_server_remove(server, "t"));
  FAILS(cuarrow_ticket_open(ticket, NULL, 0, 1, NULL, 10000, ctx, &stream), CUARROW_NOT_FOUND, "replaced or removed");
  cuarrow_string_free(ticket), cuarrow_server_free(server);
}

static void handles(void) {
  CuarrowResource *direct;
  CuarrowExport *exported;
  struct ArrowDeviceArrayStream stream;
  struct ArrowDeviceArray batch = batch_on(out);
  size_t size;
  OK(cuarrow_direct_new(device, &direct));
  if (cuarrow_device_cuda_ordinal(device) < 0) {
    FAILS(cuarrow_handle_export(&schema, &batch, 1, ctx, direct, &exported), CUARROW_UNSUPPORTED, "channel");
    return cuarrow_resource_free(direct);
  }
  for (int is_bare = 0; is_bare < 2; is_bare++, batch = batch_on(out)) {
    OK(is_bare ? cuarrow_handle_export_batch(&schema, &batch, ctx, direct, &exported)
               : cuarrow_handle_export(&schema, &batch, 1, ctx, direct, &exported));
    const uint8_t *handle = cuarrow_export_handle_bytes(exported, &size);
    CHECK(size == 72);
    OK(cuarrow_handle_open(handle, size, is_bare ? &schema : NULL, ctx, out, &stream));
    expect_stream(&stream, 1);
    cuarrow_export_free(exported);
  }
  batch.array.release(&batch.array), cuarrow_resource_free(direct);
}

// The other process of `dead_sender`. It fills the window, finds that a timeout leaves it its batch, and dies.
static void doomed_sender(void) {
  CuarrowListener *listener;
  CuarrowRequest *request;
  CuarrowSender *sender;
  size_t size;
  OK(cuarrow_listener_bind("channel", &listener));
  OK(cuarrow_listener_accept(listener, 60000, &request));
  OK(cuarrow_request_reject(request, "not yet"));
  OK(cuarrow_listener_accept(listener, 60000, &request));
  CHECK(!memcmp(cuarrow_request_body(request, &size), "all", 3) && size == 3);
  OK(cuarrow_request_reply(request, &schema, ctx, out, &sender));
  struct ArrowDeviceArray batch;
  for (int count = 0; count < 16; count++) {
    batch = batch_on(out);
    OK(cuarrow_sender_send(sender, &batch, 10000, NULL));
  }
  batch = batch_on(out);
  FAILS(cuarrow_sender_send(sender, &batch, 500, NULL), CUARROW_TIMED_OUT, "the receiver");
  expect_values(&batch);
  raise(SIGKILL);
}

static void dead_sender(void) {
  struct ArrowDeviceArrayStream stream;
  struct ArrowDeviceArray batch;
  int status;
  signal(SIGPIPE, SIG_DFL);
  pid_t child = vfork();
  if (child == 0) execl("/proc/self/exe", "checks", "doomed_sender", device_name, ".", NULL), _exit(1);
  while ((status = cuarrow_connect("channel", NULL, 0, NULL, 60000, ctx, &stream)) == CUARROW_IO) usleep(10000);
  FAILS(status, CUARROW_REJECTED, "not yet");
  OK(cuarrow_connect("channel", (const uint8_t *)"all", 3, "checks", 60000, ctx, &stream));
  CHECK(waitpid(child, &status, 0) == child && WIFSIGNALED(status));
  for (int count = 0; count < 16; count++) {
    CHECK(stream.get_next(&stream, &batch) == 0);
    expect_values(&batch);
  }
  for (int turn = 0; turn < 2; turn++)
    CHECK(stream.get_next(&stream, &batch) == EPIPE && strstr(stream.get_last_error(&stream), "cut short"));
  stream.release(&stream);
}

int main(int argc, char **argv) {
  CHECK(argc == 4 && chdir(argv[3]) == 0);
  OK(cuarrow_device_open(device_name = argv[2], &device));
  OK(cuarrow_pool_new(device, 0, &pool));
  OK(cuarrow_statistics_new(pool, &out));
  OK(cuarrow_context_new(device, out, &ctx));
#define RUN(name) if (!strcmp(argv[1], #name)) name(), puts("passed")
  RUN(errors); RUN(callbacks); RUN(writable); RUN(tickets); RUN(handles);
  RUN(borrowed_stream); RUN(validation); RUN(doomed_sender); RUN(dead_sender);
  await_live(0);
  OK(cuarrow_context_synchronize(ctx));
  CuarrowMemoryReport before, after;
  size_t freed;
  OK(cuarrow_resource_report(pool, &before));
  OK(cuarrow_pool_trim(pool, &freed));
  // A chunk that was sent counts until its receiver has let go of it.
  for (int turn = 0; turn < 2000; turn++, usleep(5000)) {
    OK(cuarrow_resource_report(pool, &after));
    if (freed == before.reserved_bytes - after.reserved_bytes) break;
  }
  CHECK(freed == before.reserved_bytes - after.reserved_bytes);
  cuarrow_device_free(device), cuarrow_resource_free(pool), cuarrow_resource_free(out), cuarrow_context_free(ctx);
  return 0;
}
