//! Selecting rows by a bitmap.

use cuarrow_column::DeviceArray;
use cuarrow_memory::{BufferMut, ExecContext, Result};

use crate::cuda::primitives::builtin::builtins;
use crate::cuda::primitives::prefix_sums::{PrefixSums, scan_kernel};
use crate::kernel::column::Bits;
use crate::{In, Kernel, Out, kernel_params};

kernel_params! {
    /// A row is kept if its value and its validity are both set.
    struct Marks {
        values: Bits,
        validity: Bits,
        rows: usize,
    }
    const MASK_TILE: usize = 4096;
}

kernel_params! {
    /// The kernel argument for a mask. The kernel must have a block for each tile.
    pub(crate) struct KeptRows<'a> {
        marks: &'a Marks,
        /// For each tile, the row of the output at which its kept rows start.
        firsts: In<'a, u64>,
        total: usize,
    }
    with "kept_rows.cuh";
}

kernel_params! {
    struct CountKept<'a> {
        marks: &'a Marks,
        tiles: usize,
        counts: Out<'a, u64>,
    }
}

builtins! {
    in "mask.cu";
    COUNT_KEPT: CountKept = "count_kept";
}

/// A mask whose kept rows have been counted in each tile.
pub(crate) struct Mask {
    marks: Marks,
    firsts: PrefixSums,
    /// The number of rows that the mask keeps.
    pub(crate) count: usize,
}

impl Mask {
    /// The kernels that count a mask's rows.
    pub(crate) fn kernels() -> [&'static Kernel; 2] {
        [COUNT_KEPT.kernel(), scan_kernel()]
    }

    /// The rows at which a boolean array is true. This waits for the count.
    pub(crate) fn of(array: &DeviceArray, ctx: &ExecContext) -> Result<Self> {
        Self::count(
            Marks { values: Bits::values(array), validity: Bits::validity(array), rows: array.len() },
            ctx,
        )
    }

    /// The rows that a kernel has marked, in a bitmap of `rows` bits. This waits for the count.
    pub(crate) fn marked(bitmap: BufferMut, rows: usize, ctx: &ExecContext) -> Result<Self> {
        assert!(8 * bitmap.len() >= rows);
        let values = Bits { data: Some(bitmap.freeze()), offset: 0 };
        Self::count(Marks { values, validity: Bits::default(), rows }, ctx)
    }

    fn count(marks: Marks, ctx: &ExecContext) -> Result<Self> {
        let tiles = marks.rows.div_ceil(MASK_TILE);
        // SAFETY: the kernel writes a count for each tile.
        let mut firsts = unsafe { PrefixSums::new(1, tiles, ctx) }?;
        let params = CountKept { marks: &marks, tiles, counts: (&mut firsts.words).into() };
        // SAFETY: the kernel reads only the bytes that hold the first `rows` bits, which both bitmaps have.
        unsafe { COUNT_KEPT.launch(ctx, &params).run_over(32 * tiles) }?;
        let count = firsts.scan_for_totals(ctx)?[0];
        Ok(Self { marks, firsts, count })
    }

    pub(crate) fn rows(&self) -> usize {
        self.marks.rows
    }

    pub(crate) fn tiles(&self) -> usize {
        self.marks.rows.div_ceil(MASK_TILE)
    }

    pub(crate) fn kept(&self) -> KeptRows<'_> {
        KeptRows { marks: &self.marks, firsts: (&self.firsts.words).into(), total: self.count }
    }
}
