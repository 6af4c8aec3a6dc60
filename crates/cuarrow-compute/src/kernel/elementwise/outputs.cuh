// Writers of one row, to which a function pushes. When IS_SIZING is true, they only count. A function should push the
// same in both launches. If it does not, its row is cut short or filled with zeros.

// Writes the bytes from `at` to `end`. Whole words are stored at once, since a GPU is slow to store single bytes.
template <bool IS_SIZING>
struct ByteWriter {
  u8* data;
  i64 at, end;
  // The whole words lie between these.
  i64 words_start = (at + 7) & ~7, words_end = end & ~7;
  u64 word = 0;

  template <class Number, class Promoted = decltype(Number() * 1)>
  __device__ void push(Number number) {
    static_assert(IS_SAME<Promoted, i32> || IS_SAME<Promoted, u32>,
                  "out.push takes a byte or text: write out.push(u8(x)) for a byte, or out.push_digits(x) for a number");
    u8 byte = number;
    if (IS_SIZING) at++;
    if (IS_SIZING || at == end) return;
    word = word >> 8 | u64(byte) << 56;
    if (at < words_start || at >= words_end) data[at] = byte;
    else if ((at & 7) == 7) *reinterpret_cast<u64*>(data + at - 7) = word;
    at++;
  }

  __device__ void push(Text bytes) {
    if (IS_SIZING) at += bytes.len;
    for (i64 index = 0; !IS_SIZING && index < bytes.len; index++) push(bytes[index]);
  }

  template <class Integer>
  __device__ void push_digits(Integer number) {
    static_assert(Integer(0.5) == 0, "out.push_digits takes an integer");
    u8 digits[40];
    int first = sizeof digits;
    for (Integer rest = number; rest != 0 || first == sizeof digits; rest /= 10) digits[--first] = '0' + abs(int(rest % 10));
    if (number < Integer()) digits[--first] = '-';
    push(Bytes{digits + first, i64(sizeof digits) - first});
  }

  __device__ void fill() {
#pragma unroll 1
    while (at < end) push(u8(0));
  }
};

// Where a row starts, or zero while rows are being sized.
template <bool IS_SIZING>
__device__ inline i64 start_of(const void* offsets, int width, i64 row) {
  return IS_SIZING ? 0 : load_offset(static_cast<const u8*>(offsets), width, row);
}

__device__ inline void set_bit(void* bits, i64 index) { atomicOr(static_cast<u32*>(bits) + (index >> 5), 1u << (index & 31)); }

template <bool IS_SIZING, int WIDTH>
struct WriteBytes : ByteWriter<IS_SIZING> {
  __device__ WriteBytes(const Results& results, i64 row)
      : ByteWriter<IS_SIZING>{results.values, start_of<IS_SIZING>(results.offsets, WIDTH, row),
                           start_of<IS_SIZING>(results.offsets, WIDTH, row + 1)} {}

  __device__ void finish(const Results& results, i64 row) {
    if (IS_SIZING) results.lengths[row] = this->at;
    else this->fill();
  }
};

// The base of the writers of lists. It tracks the row's items, from `at` to `end`.
template <bool IS_SIZING, int WIDTH>
struct ItemWriter {
  const Results& results;
  i64 at, end;

  __device__ ItemWriter(const Results& results, i64 row)
      : results(results),
        at(start_of<IS_SIZING>(results.offsets, WIDTH, row)),
        end(start_of<IS_SIZING>(results.offsets, WIDTH, row + 1)) {}

  // Reserves the next item, which is then at `at - 1`. Returns whether the caller should write it.
  __device__ bool claim_item(bool is_valid) {
    if (IS_SIZING) at++;
    if (IS_SIZING || at == end) return false;
    if (is_valid && results.item_validity) set_bit(results.item_validity, at);
    at++;
    return true;
  }
};

template <bool IS_SIZING, int WIDTH, class T>
struct WriteNumbers : ItemWriter<IS_SIZING, WIDTH> {
  using ItemWriter<IS_SIZING, WIDTH>::ItemWriter;

  __device__ void push(T item) { put(item, true); }
  __device__ void push_null() { put(T(), false); }

  __device__ void put(T item, bool is_valid) {
    if (!this->claim_item(is_valid)) return;
    if constexpr (!IS_SAME<T, bool>) reinterpret_cast<T*>(this->results.values)[this->at - 1] = item;
    else if (item) set_bit(this->results.values, this->at - 1);
  }

  __device__ void finish(const Results& results, i64 row) {
    if (IS_SIZING) results.lengths[row] = this->at;
    while (!IS_SIZING && this->at < this->end) push(T());
  }
};

template <bool IS_SIZING, int WIDTH, int ITEM_WIDTH>
struct WriteStrings : ItemWriter<IS_SIZING, WIDTH> {
  ByteWriter<IS_SIZING> bytes;

  __device__ WriteStrings(const Results& results, i64 row)
      : ItemWriter<IS_SIZING, WIDTH>(results, row),
        bytes{results.values, start_of<IS_SIZING>(results.item_starts, 8, row),
              start_of<IS_SIZING>(results.item_starts, 8, row + 1)} {}

  __device__ void push(Text item) { put(item, true); }
  __device__ void push_null() { put({}, false); }

  __device__ void put(Bytes item, bool is_valid) {
    bool has_place = this->claim_item(is_valid);
    if (IS_SIZING || has_place) bytes.push(item);
    if (has_place) store_integer(this->results.item_offsets, ITEM_WIDTH, this->at, bytes.at);
  }

  __device__ void finish(const Results& results, i64 row) {
    if (IS_SIZING) results.lengths[row] = this->at, results.item_lengths[row] = bytes.at;
    while (!IS_SIZING && this->at < this->end) push(Bytes{});
    if (!IS_SIZING) bytes.fill();
  }
};
