// Checks the contents of one level of an array. Nothing here trusts what it reads.

__device__ inline bool is_continuation(u8 byte) { return (byte & 0xc0) == 0x80; }
__device__ inline int sequence_len(u8 lead) { return lead < 0x80 ? 1 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4; }

// Whether the byte at `at` starts a whole character, or lies inside one. Text is UTF-8 if this holds throughout.
__device__ inline bool is_utf8_at(Bytes text, i64 at) {
  u8 byte = text.data[at];
  if (byte < 0x80) return true;
  if (is_continuation(byte)) {
    for (int back = 1; back <= 3 && back <= at; back++)
      if (!is_continuation(text.data[at - back])) return sequence_len(text.data[at - back]) > back;
    return false;
  }
  if (byte < 0xc2 || byte > 0xf4 || at + sequence_len(byte) > text.len) return false;
  for (int ahead = 1; ahead < sequence_len(byte); ahead++)
    if (!is_continuation(text.data[at + ahead])) return false;
  // Overlong forms, surrogates, and code points past the last.
  u8 next = text.data[at + 1];
  return !(byte == 0xe0 && next < 0xa0) && !(byte == 0xed && next > 0x9f) && !(byte == 0xf0 && next < 0x90) &&
         !(byte == 0xf4 && next > 0x8f);
}

// Whether text that is not empty starts and ends between characters.
__device__ inline bool has_char_boundaries(Bytes text) {
  i64 lead = text.len - 1;
  while (lead > 0 && lead > text.len - 4 && is_continuation(text.data[lead])) lead--;
  return !is_continuation(text.data[0]) && lead + sequence_len(text.data[lead]) <= text.len;
}

// Checks offsets and, for text, UTF-8. The bytes under a null may be anything.
KERNEL check_offsets(const Check& check) {
  const Column& column = check.column;
  i64 first = column.offset(column.values, 0), last = column.offset(column.values, check.rows);
  bool is_text = check.is_text && 0 <= first && first <= last && last <= check.limit;
  for (i64 row = first_row(); row < check.rows; row += row_step()) {
    i64 start = column.offset(column.values, row), end = column.offset(column.values, row + 1);
    if (start < 0 || end < start || end > check.limit) check.faults.fail(row, OUT_OF_BOUNDS);
    else if (is_text && start < end && column.validity[row] && !has_char_boundaries({column.data + start, end - start}))
      check.faults.fail(row, NOT_UTF8);
  }
  for (i64 at = first_row(); is_text && at < last - first; at += row_step()) {
    if (is_utf8_at({column.data + first, last - first}, at)) continue;
    auto ends_before = [&](i64 row) { return column.integer(row + 1) <= first + at; };
    i64 row = partition_point(check.rows - 1, ends_before);
    if (column.validity[row]) return check.faults.fail(row, NOT_UTF8);
  }
}

KERNEL check_list_views(const Check& check) {
  for (i64 row = first_row(); row < check.rows; row += row_step()) {
    i64 start = check.column.integer(row), size = load_signed(check.column.data, check.column.width, row);
    if (start < 0 || size < 0 || size > check.limit - start) check.faults.fail(row, OUT_OF_BOUNDS);
  }
}

// Checks a row's view and returns its bytes. If the view is out of bounds, it reports that and returns no bytes.
__device__ inline Bytes checked_view(const Check& check, i64 row) {
  const u32* view = reinterpret_cast<const u32*>(check.column.values) + 4 * row;
  const u8* inline_bytes = check.column.values + 16 * row + 4;
  bool is_inline = view[0] <= MAX_INLINE_BYTES, matches = true;
  if (!is_inline && (view[2] >= check.limit || i64(view[3]) + view[0] > load<Bytes>(check.column.data, view[2]).len)) {
    check.faults.fail(row, OUT_OF_BOUNDS);
    return {};
  }
  Bytes bytes = check.column.view(row);
  for (u32 at = view[0]; at < MAX_INLINE_BYTES; at++) matches &= inline_bytes[at] == 0;
  for (int at = 0; at < 4 && !is_inline; at++) matches &= inline_bytes[at] == bytes.data[at];
  if (!matches) check.faults.fail(row, BAD_VIEW_BYTES);
  return bytes;
}

// Checks views. A thread checks the text of a short row alone, and its whole warp checks a long row together.
KERNEL check_views(const Check& check) {
  for (i64 row = first_row(); row < whole_warps(check.rows); row += row_step()) {
    Bytes own = row < check.rows && check.column.validity[row] ? checked_view(check, row) : Bytes{};
    if (!check.is_text) continue;
    bool is_long = own.len > 128;
    for (i64 at = 0; !is_long && at < own.len; at++)
      if (!is_utf8_at(own, at)) check.faults.fail(row, NOT_UTF8);
    for (u32 owners = __ballot_sync(FULL_WARP, is_long); owners; owners &= owners - 1) {
      i64 shared = row - lane() + __ffs(owners) - 1;
      Bytes text = check.column.view(shared);
      for (i64 at = lane(); at < text.len; at += 32)
        if (!is_utf8_at(text, at)) check.faults.fail(shared, NOT_UTF8);
    }
  }
}

template <class T>
__device__ inline void check_indices_of(const Check& check) {
  for (i64 first = first_row(); first < check.rows; first += PER_THREAD * row_step()) {
    T keys[PER_THREAD];
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) keys[k] = load<T>(check.column.values, min(first + k * row_step(), check.rows - 1));
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) {
      i64 row = first + k * row_step();
      if (keys[k] >= u64(check.limit) && row < check.rows && check.column.validity[row]) check.faults.fail(row, OUT_OF_BOUNDS);
    }
  }
}

// Checks indices, or a dictionary's keys. They are read as unsigned, so `limit` must be low enough to exclude
// negative ones.
KERNEL check_indices(const Check& check) {
  if (check.column.width == 8) check_indices_of<u64>(check);
  else if (check.column.width == 4) check_indices_of<u32>(check);
  else if (check.column.width == 2) check_indices_of<u16>(check);
  else check_indices_of<u8>(check);
}

KERNEL check_union(const CheckUnion& p) {
  const Check& check = p.check;
  for (i64 row = first_row(); row < check.rows; row += row_step()) {
    u8 id = check.column.values[row];
    if (id > 127 || p.lens[id] < 0) check.faults.fail(row, UNKNOWN_ID);
    else if (p.offsets && (p.offsets[row] < 0 || p.offsets[row] >= p.lens[id])) check.faults.fail(row, OUT_OF_BOUNDS);
  }
}

// Checks run ends, which must increase and must reach the limit.
KERNEL check_runs(const Check& check) {
  for (i64 run = first_row(); run < check.rows; run += row_step()) {
    i64 end = check.column.integer(run);
    if (end <= (run > 0 ? check.column.integer(run - 1) : 0)) check.faults.fail(run, OUT_OF_BOUNDS);
    else if (run == check.rows - 1 && end < check.limit) check.faults.fail(run, RUNS_TOO_SHORT);
  }
}
