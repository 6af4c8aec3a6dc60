// Shares a table by name. One process serves it until its input ends, and others list and read it.
// usage: share_tables serve|read SOCKET DEVICE
#include <string.h>

#include "example.h"

static void serve(const char *socket, const CuarrowContext *ctx, const CuarrowResource *pool) {
  CuarrowServer *server;
  char *ticket;
  struct ArrowDeviceArray flights = upload_flights(ctx, pool);
  must(cuarrow_server_bind(socket, ctx, pool, &server));
  must(cuarrow_server_put(server, "flights", &flights_type, &flights, 1, &ticket));
  cuarrow_string_free(ticket);

  puts("serving");
  fflush(stdout);
  while (getchar() != EOF) continue;
  cuarrow_server_free(server);
}

static void list_tables(const CuarrowClient *client) {
  CuarrowTableList *tables;
  must(cuarrow_client_list(client, &tables));
  for (size_t index = 0; index < cuarrow_table_list_count(tables); index++) {
    const CuarrowTableInfo *table = cuarrow_table_list_get(tables, index);
    printf("%s: %zu rows, %zu columns\n", table->name, table->rows, table->columns);
  }
  cuarrow_table_list_free(tables);
}

static void read_delays(const CuarrowClient *client, const CuarrowContext *ctx) {
  const char *columns[] = {"delay", NULL};
  CuarrowReadOptions options = {.columns = columns, .start_row = 1};
  struct ArrowDeviceArrayStream stream;
  struct ArrowSchema schema;
  must(cuarrow_client_read(client, "flights", &options, ctx, NULL, &stream));

  int error = stream.get_schema(&stream, &schema);
  if (!error && strcmp(schema.children[0]->format, "l") != 0) fputs("the delays are not Int64\n", stderr), exit(1);
  struct ArrowDeviceArray batch;
  while (!error && !(error = stream.get_next(&stream, &batch)) && batch.array.release) {
    // The batch lies in the server's memory, where a kernel can read it. To print it, copy it to the CPU.
    struct ArrowArray on_cpu;
    must(cuarrow_download(&schema, &batch, ctx, &on_cpu));
    const struct ArrowArray *delays = on_cpu.children[0];
    const int64_t *minutes = delays->buffers[1];
    for (int64_t row = 0; row < delays->length; row++) printf("%" PRId64 "\n", minutes[delays->offset + row]);
    on_cpu.release(&on_cpu);
  }
  if (error) fprintf(stderr, "%s\n", stream.get_last_error(&stream)), exit(1);
  schema.release(&schema);
  stream.release(&stream);
}

int main(int argc, char **argv) {
  if (argc != 4 || (strcmp(argv[1], "serve") != 0 && strcmp(argv[1], "read") != 0))
    return fputs("usage: share_tables serve|read SOCKET DEVICE\n", stderr), 2;
  CuarrowDevice *device;
  CuarrowContext *ctx;
  must(cuarrow_device_open(argv[3], &device));
  must(cuarrow_context_new(device, NULL, &ctx));

  if (strcmp(argv[1], "serve") == 0) {
    CuarrowResource *pool;
    must(cuarrow_pool_new(device, 0, &pool));
    serve(argv[2], ctx, pool);
    cuarrow_resource_free(pool);
  } else {
    CuarrowClient *client;
    must(cuarrow_client_new(argv[2], "example", 60000, 1, &client));
    list_tables(client);
    read_delays(client, ctx);
    cuarrow_client_free(client);
  }

  cuarrow_context_free(ctx);
  cuarrow_device_free(device);
  return 0;
}
