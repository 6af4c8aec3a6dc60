// Specialised by mod.rs, which puts these in front:
//   the user's `function` and its Output; if it pushes, IS_PUSHED and its Writer
//   INPUTS      the parameters, each followed by a comma
//   READERS     statements that make readers of those
//   ALL_VALID   whether every input is valid at `row`
//   ARGUMENTS   their values at `row`

template <class T>
__device__ void store(const Results& results, i64 row, T value) {
  if constexpr (IS_SAME<T, bool>) write_bit(reinterpret_cast<u32*>(results.values), row, value);
  else if (row < results.rows) reinterpret_cast<T*>(results.values)[row] = value;
}

// The function is not called for a null row, which holds zero or nothing. Its `null_row()` clears `valid`.
extern "C" __global__ void elementwise(INPUTS const __grid_constant__ Results results) {
  READERS
  for (i64 row = first_row(); row < whole_warps(results.rows); row += row_step()) {
    bool valid = row < results.rows && ALL_VALID;
#ifdef IS_PUSHED
    auto run = [&](auto out) {
      // A row that becomes null must drop what it has pushed, so it is finished through this unused copy of the
      // writer.
      auto untouched = out;
      if (valid) function(valid, out, ARGUMENTS);
      if (valid) out.finish(results, row);
      else untouched.finish(results, row);
    };
    if (row < results.rows && results.lengths) run(Writer<true>(results, row));
    else if (row < results.rows) run(Writer<false>(results, row));
#else
    store(results, row, valid ? function(valid, ARGUMENTS) : Output());
#endif
    if (results.validity) write_bit(results.validity, row, valid);
  }
}
