__device__ inline u64 code_of(const Field& field, const Key& key, i64 row) {
  i64 at = key.locate(row);
  u64 code = ((key.limb(at, field.limb) ^ field.flip) - field.least) >> field.shift;
  code = (field.limb == CONSTANT ? 0 : code) + field.first;
  return (key.is_valid(at) ? code : field.null) >> field.dropped;
}

// The same for any key, which would be slow to compile once for each row in flight.
__device__ __noinline__ inline u64 code_of_any(const Field& field, i64 row) { return code_of(field, field.key, row); }

// See `narrowed` for WIDTH.
template <int WIDTH>
KERNEL pack_fields(const Pack& p) {
  for (i64 first = first_row(); first < p.rows; first += EACH * row_step()) {
    u32 sources[EACH];
    u64 packed[EACH] = {};
#pragma unroll
    for (int k = 0; k < EACH; k++) {
      i64 row = min(first + k * row_step(), p.rows - 1);
      sources[k] = p.order ? p.order[row] : u32(row);
    }
#pragma unroll 1
    for (int index = 0; index < p.fields.count; index++) {
      const Field& field = p.fields[index];
#pragma unroll
      for (int k = 0; k < EACH; k++) {
        u64 code = WIDTH > 0 ? code_of(field, narrowed<WIDTH>(field.key), sources[k]) : code_of_any(field, sources[k]);
        // A field of 64 bits is alone, so nothing needs to be shifted.
        packed[k] = packed[k] << field.bits % 64 | code;
      }
    }
#pragma unroll
    for (int k = 0; k < EACH; k++) {
      i64 row = first + k * row_step();
      if (row < p.rows) p.low[row] = u32(packed[k]);
      if (row < p.rows && p.high) p.high[row] = u32(packed[k] >> 32);
    }
  }
}
