// What the examples share: error handling, and a small table of flights. A real program would build its Arrow structs with a
// library, such as nanoarrow or Arrow C++.
#include <cuarrow.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

// Ends the program if a call has failed.
static inline void must(CuarrowStatus status) {
  if (status == CUARROW_OK) return;
  fprintf(stderr, "%s\n", cuarrow_last_error());
  exit(1);
}

static inline void release(struct ArrowDeviceArray *array) {
  if (array->array.release) array->array.release(&array->array);
}

// These structs point only at static memory, so releasing one frees nothing.
static inline void release_schema(struct ArrowSchema *schema) { schema->release = NULL; }
static inline void release_array(struct ArrowArray *array) { array->release = NULL; }

static struct ArrowSchema airport_type = {.format = "u", .name = "airport", .release = release_schema};
static struct ArrowSchema delay_type = {.format = "l", .name = "delay", .release = release_schema};
static struct ArrowSchema *flight_columns[] = {&airport_type, &delay_type};
static struct ArrowSchema flights_type = {
    .format = "+s", .n_children = 2, .children = flight_columns, .release = release_schema};

// Uploads a batch of four flights. The caller owns it.
static inline struct ArrowDeviceArray upload_flights(const CuarrowContext *ctx, const CuarrowResource *out) {
  static const int32_t offsets[] = {0, 3, 6, 9, 12};
  static const int64_t minutes[] = {2, 75, -4, 120};
  static const void *airport_buffers[] = {NULL, offsets, "iahmiaatlord"}, *delay_buffers[] = {NULL, minutes};
  struct ArrowArray airports = {.length = 4, .n_buffers = 3, .buffers = airport_buffers, .release = release_array};
  struct ArrowArray delays = {.length = 4, .n_buffers = 2, .buffers = delay_buffers, .release = release_array};
  struct ArrowDeviceArray columns[2], flights;
  must(cuarrow_upload(&airport_type, &airports, ctx, out, &columns[0]));
  must(cuarrow_upload(&delay_type, &delays, ctx, out, &columns[1]));
  must(cuarrow_batch_from_columns(&flights_type, columns, 2, ctx, &flights));
  return flights;
}
