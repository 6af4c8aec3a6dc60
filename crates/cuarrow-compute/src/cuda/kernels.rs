//! The built-in kernels, and the files that each is made of.

use std::sync::LazyLock;

use crate::kernel::Kernel;

/// The text of some files in `kernels/`, after the one that all share.
macro_rules! source {
    ($($file:literal),*) => {
        concat!(
            include_str!("../kernels/common.cuh"),
            $("#line 1 \"", $file, "\"\n", include_str!(concat!("../kernels/", $file)),)*
        )
    };
}

pub(crate) use source;

macro_rules! kernels {
    ($($source:expr => $($constant:ident = $name:literal $(with $prefix:literal)?),+;)+) => {
        $($(
            pub(crate) static $constant: LazyLock<Kernel> =
                LazyLock::new(|| Kernel::from_source($name, [$("#define REDUCE ", $prefix, "\n",)? $source].concat()));
        )+)+

        /// Every kernel that is not made for one expression.
        pub fn all() -> Vec<&'static Kernel> {
            vec![$($(&*$constant,)+)+]
        }
    };
}

kernels! {
    source!("scratch.cu") => STORE_BYTES = "store_bytes", SCAN_SERIES = "scan_series";
    source!("null_count.cu") => COUNT_BITS = "count_bits";
    source!("validate.cu") =>
        CHECK_OFFSETS = "check_offsets",
        CHECK_LIST_VIEWS = "check_list_views",
        CHECK_VIEWS = "check_views",
        CHECK_KEYS = "check_keys",
        CHECK_UNION = "check_union",
        CHECK_RUNS = "check_runs";
    source!("indices.cuh", "moves.cu") =>
        COUNT_KEPT = "count_kept",
        MOVE_MASKED = "move_masked",
        MOVE_INDEXED = "move_indexed";
    source!("indices.cuh", "ranges.cu") =>
        MEASURE_RANGES = "measure_ranges",
        PLACE_RANGES = "place_ranges",
        SPREAD_RANGES = "spread_ranges",
        REPOINT_VIEWS = "repoint_views",
        SIZES_OF_RANGES = "sizes_of_ranges";
    source!("indices.cuh", "encoded.cu") =>
        MARK_CHILD = "mark_child",
        PLACE_CHILD = "place_child",
        MARK_RUNS = "mark_runs",
        PLACE_RUNS = "place_runs";
    source!("concat.cu") => COPY_PIECES = "copy_pieces";
    source!("key.cuh", "pack.cu") => SURVEY_LIMB = "survey_limb", PACK_FIELDS = "pack_fields";
    source!("rank.cu") => MERGE_RUNS = "merge_runs", RANK_STRINGS = "rank_strings";
    source!("radix.cu") => COUNT_DIGITS = "count_digits", SCATTER_DIGITS = "scatter_digits";
    source!("key.cuh", "partition.cu") => HASH_ROWS = "hash_rows", FIND_PARTITIONS = "find_partitions";
    source!("numbers.cuh", "key.cuh", "reduce.cu") =>
        SUM_BOOL = "reduce_column" with "reduce(job, Sum<bool, Wide<2>>{job.key.values})",
        SUM_I8 = "reduce_column" with "reduce(job, Sum<i8, Wide<2>>{job.key.values})",
        SUM_I16 = "reduce_column" with "reduce(job, Sum<i16, Wide<2>>{job.key.values})",
        SUM_I32 = "reduce_column" with "reduce(job, Sum<i32, Wide<2>>{job.key.values})",
        SUM_I64 = "reduce_column" with "reduce(job, Sum<i64, Wide<2>>{job.key.values})",
        SUM_U8 = "reduce_column" with "reduce(job, Sum<u8, Wide<2>>{job.key.values})",
        SUM_U16 = "reduce_column" with "reduce(job, Sum<u16, Wide<2>>{job.key.values})",
        SUM_U32 = "reduce_column" with "reduce(job, Sum<u32, Wide<2>>{job.key.values})",
        SUM_U64 = "reduce_column" with "reduce(job, Sum<u64, Wide<2>>{job.key.values})",
        SUM_I128 = "reduce_column" with "reduce(job, Sum<Wide<2>, Wide<3>>{job.key.values})",
        SUM_I256 = "reduce_column" with "reduce(job, Sum<Wide<4>, Wide<5>>{job.key.values})",
        SUM_F16 = "reduce_column" with "reduce(job, Sum<f16, f64>{job.key.values})",
        SUM_F32 = "reduce_column" with "reduce(job, Sum<f32, f64>{job.key.values})",
        SUM_F64 = "reduce_column" with "reduce(job, Sum<f64, f64>{job.key.values})",
        LEAST = "reduce_column" with "specialise(job.key, [&](const Key& key) { reduce(job, Extreme<false>{key}); })",
        GREATEST = "reduce_column" with "specialise(job.key, [&](const Key& key) { reduce(job, Extreme<true>{key}); })";
}
