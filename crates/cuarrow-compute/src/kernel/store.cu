// Copies bytes from the kernel's arguments into a buffer. See `upload_bytes` in buffers.rs.

extern "C" __global__ void cuarrow_store_bytes(const __grid_constant__ StoreBytes p) {
  for (i64 at = first_row(); at < p.len; at += row_step()) p.to[p.first + at] = u8(p.words[at / 8] >> at % 8 * 8);
}
