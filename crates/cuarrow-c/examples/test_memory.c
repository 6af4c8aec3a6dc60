// Tests where an operation's memory goes: first a right operation, and then a wrong one. usage: test_memory DEVICE
#include "example.h"

static struct ArrowSchema row_number_type = {.format = "I", .release = release_schema};

// Sorts flights, latest first. The row numbers go on `scratch`, and the result on `out`.
static CuarrowStatus latest_first(const struct ArrowDeviceArray *flights, const CuarrowContext *ctx,
                                  const CuarrowResource *scratch, const CuarrowResource *out,
                                  struct ArrowDeviceArray *result) {
  CuarrowSortKey key = {.column = "delay", .descending = 1};
  struct ArrowDeviceArray order = {0};
  CuarrowStatus status = cuarrow_sort_indices(&flights_type, flights, &key, 1, ctx, scratch, &order);
  if (!status) status = cuarrow_take(&flights_type, flights, &row_number_type, &order, ctx, out, result);
  release(&order);
  return status;
}

static CuarrowStatus right(void *flights, const CuarrowContext *ctx, const CuarrowResource *out,
                           struct ArrowDeviceArray *result) {
  return latest_first(flights, ctx, cuarrow_context_temp(ctx), out, result);
}

// This gives the same rows, but uses `out` for a temporary.
static CuarrowStatus wrong(void *flights, const CuarrowContext *ctx, const CuarrowResource *out,
                           struct ArrowDeviceArray *result) {
  return latest_first(flights, ctx, out, out, result);
}

// Prints the report, and returns the number of the rule that the operation broke, or 0.
static int check(const CuarrowDevice *device, const char *name, CuarrowOperation operation, void *flights) {
  CuarrowContractReport report;
  must(cuarrow_check_resource_contract(device, name, operation, flights, &flights_type, 1, &report));
  puts(report.text);
  cuarrow_string_free(report.text);
  return report.broken_rule;
}

int main(int argc, char **argv) {
  if (argc != 2) return fputs("usage: test_memory DEVICE\n", stderr), 2;
  CuarrowDevice *device;
  CuarrowContext *ctx;
  must(cuarrow_device_open(argv[1], &device));
  must(cuarrow_context_new(device, NULL, &ctx));
  struct ArrowDeviceArray flights = upload_flights(ctx, cuarrow_context_temp(ctx));

  int failed = check(device, "right", right, &flights) != 0;
  failed |= check(device, "wrong", wrong, &flights) != 2;

  release(&flights);
  cuarrow_context_free(ctx);
  cuarrow_device_free(device);
  return failed;
}
