// Copies many pieces to their targets in one launch. Each piece has its own consecutive blocks.
KERNEL copy_pieces(const CopyPieces& p) {
  const Job* stored = reinterpret_cast<const Job*>(p.stored);
  i64 after = partition_point(p.count, [&](i64 index) {
    return (stored ? stored[index].first_block : p.jobs[index].first_block) <= blockIdx.x;
  });
  Job piece;
  if (stored) piece = stored[after - 1];
  else piece = p.jobs[after - 1];
  u8* to = reinterpret_cast<u8*>(piece.to);
  i64 start = (blockIdx.x - piece.first_block) * PIECE_TILE, len = piece.end - piece.first;
  // Copies the tile's integers or views. All loads come before the first store.
  auto copy = [&](auto read, auto write) {
    constexpr int PER_THREAD = PIECE_TILE / THREADS;
    i64 at = start + threadIdx.x;
    decltype(read(0)) values[PER_THREAD];
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) values[k] = read(min(at + THREADS * k, len - 1));
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++)
      if (at + THREADS * k < len) write(piece.first + at + THREADS * k, values[k]);
  };
  if (piece.operation == Operation::Add)
    return copy([&](i64 at) { return load_unsigned(piece.from, piece.detail, at); },
                [&](i64 place, u64 value) { store_integer(to, piece.detail, place, value + piece.amount); });
  if (piece.operation == Operation::AddToViews)
    return copy([&](i64 at) { return TwoWords{load<u64>(piece.from, 2 * at), load<u64>(piece.from, 2 * at + 1)}; },
                [&](i64 place, TwoWords view) {
                  if (u32(view.low) > MAX_INLINE_BYTES) view.high += piece.amount;
                  reinterpret_cast<TwoWords*>(to)[place] = view;
                });
#pragma unroll 1
  for (i64 at = start + threadIdx.x; at < start + PIECE_TILE; at += THREADS) {
    if (piece.operation == Operation::CopyBits) {
      i64 word = piece.first / 32 + at, row = 32 * word - piece.first;
      if (row >= len) return;
      Bits bits = {{piece.from, piece.detail}};
      u32 value = row < 0 ? bits.word(0, len) << -row : bits.word(row, len);
      store_bits(reinterpret_cast<u32*>(to), word, value, piece.first, piece.end, piece.amount);
    } else if (at >= len) {
      return;
    } else if (piece.ids[at] == piece.detail) {
      store_integer(to, 4, piece.first + at, load<u32>(piece.from, at) + piece.amount);
    }
  }
}
