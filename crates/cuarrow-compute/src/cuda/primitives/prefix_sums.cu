// Each block replaces each of the `len` counts of one series by the sum of the counts before it. The series' total
// goes in the word after the series, and also in `totals` unless that is null. A block must be whole warps.
template <class T>
KERNEL scan_series(const ScanSeries& p) {
  T* series = reinterpret_cast<T*>(p.all) + blockIdx.x * (p.len + 1);
  T carried = 0;
  for (i64 start = 0; start < p.len; start += blockDim.x * PER_THREAD) {
    i64 first = start + threadIdx.x * PER_THREAD;
    T counts[PER_THREAD], sum = 0, total;
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) sum += counts[k] = first + k < p.len ? series[first + k] : 0;
    T before = carried + block_scan(sum, total);
#pragma unroll
    for (int k = 0; k < PER_THREAD; k++) {
      if (first + k < p.len) series[first + k] = before;
      before += counts[k];
    }
    carried += total;
  }
  if (threadIdx.x == 0) {
    series[p.len] = carried;
    if (p.totals) p.totals[blockIdx.x] = reinterpret<u64>(carried);
  }
}
