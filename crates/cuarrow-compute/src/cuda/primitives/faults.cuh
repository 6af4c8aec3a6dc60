// The device side of faults.rs.

struct FaultReporter : FaultReporterFields {
  // Reports a bad row. The slot starts as zero and holds a complement, so the maximum keeps the lowest row.
  __device__ void fail(i64 row, u32 cause, int check = 0) const {
    u64 record = ~(u64(row) << CAUSE_BITS | cause), *slot = slots + first + check;
    if (record > *static_cast<volatile u64*>(slot)) atomicMax(slot, record);
  }
};
