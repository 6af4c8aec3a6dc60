// An operation in several steps: the airports of late flights, in upper case. usage: write_operation DEVICE
#include "example.h"

static struct ArrowSchema bool_type = {.format = "b", .release = release_schema};
static CuarrowElementwise *is_late, *upper;

// Makes a function of one input, which its source calls by the schema's name.
static CuarrowElementwise *function_of(struct ArrowSchema *input, const char *source, const struct ArrowSchema *output) {
  struct ArrowSchema inputs = {.format = "+s", .n_children = 1, .children = &input, .release = release_schema};
  CuarrowElementwise *function;
  must(cuarrow_elementwise_new(&inputs, source, output, &function));
  return function;
}

static CuarrowStatus late_airports(const struct ArrowDeviceArray *flights, const CuarrowContext *ctx,
                                   const CuarrowResource *out, struct ArrowDeviceArray *result) {
  const CuarrowResource *temp = cuarrow_context_temp(ctx);
  struct ArrowDeviceArray airports = {0}, delays = {0}, mask = {0}, kept = {0};
  CuarrowOperand delay = {.schema = &delay_type, .array = &delays};
  CuarrowOperand airport = {.schema = &airport_type, .array = &kept};

  CuarrowStatus status = cuarrow_batch_column(&flights_type, flights, 0, ctx, temp, &airports);
  if (!status) status = cuarrow_batch_column(&flights_type, flights, 1, ctx, temp, &delays);
  if (!status) status = cuarrow_elementwise_call(is_late, &delay, 1, ctx, temp, &mask);
  if (!status) status = cuarrow_filter(&airport_type, &airports, &bool_type, &mask, ctx, temp, &kept);
  if (!status) status = cuarrow_elementwise_call(upper, &airport, 1, ctx, out, result);

  release(&airports), release(&delays), release(&mask), release(&kept);
  return status;
}

int main(int argc, char **argv) {
  if (argc != 2) return fputs("usage: write_operation DEVICE\n", stderr), 2;
  CuarrowDevice *device;
  CuarrowContext *ctx;
  CuarrowResource *pool;
  must(cuarrow_device_open(argv[1], &device));
  must(cuarrow_context_new(device, NULL, &ctx));
  must(cuarrow_pool_new(device, 0, &pool));

  is_late = function_of(&delay_type, "delay > 60", &bool_type);
  upper = function_of(&airport_type,
                      "for (i64 i = 0; i < airport.len; i++)"
                      "  out.push(airport[i] >= 'a' && airport[i] <= 'z' ? airport[i] - 32 : airport[i]);",
                      &airport_type);

  struct ArrowDeviceArray flights = upload_flights(ctx, pool), late;
  must(late_airports(&flights, ctx, pool, &late));

  struct ArrowArray on_cpu;
  must(cuarrow_download(&airport_type, &late, ctx, &on_cpu));
  const int32_t *offsets = (const int32_t *)on_cpu.buffers[1] + on_cpu.offset;
  const char *bytes = on_cpu.buffers[2];
  for (int64_t row = 0; row < on_cpu.length; row++)
    printf("%.*s\n", (int)(offsets[row + 1] - offsets[row]), bytes + offsets[row]);

  on_cpu.release(&on_cpu);
  release(&flights);
  cuarrow_elementwise_free(is_late);
  cuarrow_elementwise_free(upper);
  cuarrow_resource_free(pool);
  cuarrow_context_free(ctx);
  cuarrow_device_free(device);
  return 0;
}
