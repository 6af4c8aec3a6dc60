// Readers of columns. Each has a type `Value`, a method `is_valid(row)`, and `[row]`, which may be used only on a
// valid row.

using i128 = __int128;
using u128 = unsigned __int128;

template <class T>
struct ReadNumber {
  using Value = T;
  Column column;

  __device__ bool is_valid(i64 row) const { return column.validity[row]; }

  __device__ T operator[](i64 row) const {
    if constexpr (IS_SAME<T, bool>) return column.flag(row);
    // A decimal's buffer may be aligned to only eight bytes.
    else if constexpr (IS_SAME<T, i128>) return u128(load<u64>(column.values, 2 * row + 1)) << 64 | load<u64>(column.values, 2 * row);
    else return load<T>(column.values, row);
  }
};

template <Kind KIND, int WIDTH>
struct ReadBytes {
  using Value = Bytes;
  Column column;

  __device__ bool is_valid(i64 row) const { return column.validity[row]; }

  __device__ Bytes operator[](i64 row) const {
    Column known = column;
    known.kind = KIND;
    known.width = WIDTH;
    return known.bytes(row);
  }
};

template <int WIDTH, class ReadValues>
struct ReadDictionary {
  using Value = typename ReadValues::Value;
  Column keys;
  ReadValues values;

  __device__ bool is_valid(i64 row) const { return keys.validity[row] && values.is_valid(key(row)); }
  __device__ Value operator[](i64 row) const { return values[key(row)]; }
  __device__ i64 key(i64 row) const { return load_unsigned(keys.values, WIDTH, row); }
};

// One row of a list. A null item reads as zero, or as empty.
template <class ReadItems>
struct List {
  ReadItems items;
  i64 start, len;

  __device__ bool is_valid(i64 index) const { return items.is_valid(start + index); }

  __device__ typename ReadItems::Value operator[](i64 index) const {
    return is_valid(index) ? items[start + index] : typename ReadItems::Value();
  }
};

// WIDTH is the width of the offsets or, for a fixed-size list, the number of items in every row.
template <Kind KIND, int WIDTH, class ReadItems>
struct ReadList {
  using Value = List<ReadItems>;
  Column column;
  ReadItems items;

  __device__ bool is_valid(i64 row) const { return column.validity[row]; }

  __device__ Value operator[](i64 row) const {
    if (KIND == Kind::Fixed) return {items, row * WIDTH, WIDTH};
    i64 start = load_offset(column.values, WIDTH, row);
    if (KIND == Kind::ListViews) return {items, start, load_offset(column.data, WIDTH, row)};
    return {items, start, load_offset(column.values, WIDTH, row + 1) - start};
  }
};
