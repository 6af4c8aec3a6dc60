//! Ranges for NVIDIA's profilers.

use std::marker::PhantomData;

/// An NVTX range on this thread, which ends on drop. With no profiler attached, it costs about as much as an
/// allocation.
#[derive(Debug)]
#[must_use]
pub struct NvtxRange(PhantomData<*const ()>);

impl NvtxRange {
    /// Starts the range `cuarrow::name`.
    pub fn new(name: &'static str) -> Self {
        nvtx::range_push!("cuarrow::{name}");
        Self(PhantomData)
    }
}

impl Drop for NvtxRange {
    fn drop(&mut self) {
        nvtx::range_pop!();
    }
}
