struct FaultReporter : FaultReporterFields {
  // Keeps the lowest row at fault, in a slot that starts as zero.
  __device__ void fail(i64 row, u32 cause, int check = 0) const {
    u64 record = ~(u64(row) << CAUSE_BITS | cause), *slot = slots + first + check;
    if (record > *static_cast<volatile u64*>(slot)) atomicMax(slot, record);
  }
};
