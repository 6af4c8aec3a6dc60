// Adds the number of set bits in [first, end) to `total`. The bitmap may have any alignment.
KERNEL count_bits(const CountBits& p) {
  // The aligned words that lie wholly inside, and the fewer than 64 bits on each side of them.
  i64 misalignment = i64(u64(p.bits) & 7) * 8;
  i64 low = min((p.first + misalignment + 63) / 64 * 64 - misalignment, p.end);
  i64 words = (p.end - low) / 64, high = low + 64 * words;
  const u64* aligned = reinterpret_cast<const u64*>(p.bits + low / 8);

  u64 count = 0;
  for (i64 word = first_row(); word < words; word += row_step()) count += __popcll(aligned[word]);
  for (i64 index = p.first + first_row(); index < low; index += row_step()) count += bit(p.bits, index);
  for (i64 index = high + first_row(); index < p.end; index += row_step()) count += bit(p.bits, index);

  for (int step = 16; step > 0; step /= 2) count += __shfl_down_sync(~0u, count, step);
  if (threadIdx.x % 32 == 0 && count > 0) atomicAdd(p.total, count);
}
