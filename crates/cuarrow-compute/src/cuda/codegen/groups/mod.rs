//! The kernels that put rows in a hash table, or look rows up in one. They are generated for each [`Grouping`].

mod accumulators;
mod build;
mod finish;
mod look_up;

use std::sync::Arc;

use cuarrow_column::DeviceRecordBatch;
use cuarrow_memory::Result;

use self::accumulators::Accumulators;
pub(crate) use self::build::GroupTable;
use self::build::{Build, Estimate};
use self::finish::Finish;
pub(crate) use self::look_up::Matches;
use super::source::{cuda_type, rows_source};
use super::{Targets, cached_kernel, nullable_nodes, rows_per_thread};
use crate::cuda::primitives::builtin::source;
use crate::cuda::primitives::hash_table::{self, Encoding, KeyFormat};
use crate::cuda::primitives::key::Key;
use crate::kernel::Declarations;
use crate::plan::order::value_type;
use crate::plan::{Grouping, HUGE_FLOAT, HUGE_SCALE};
use crate::{Kernel, Param};

/// What a table is for.
#[derive(Clone, Copy)]
pub(crate) enum Purpose<'a> {
    /// The table's groups become the rows of a result, which takes its keys from these columns.
    Aggregate(&'a DeviceRecordBatch),
    /// Rows are looked up in the table, which gives the first row that has their keys.
    Index { nulls_match: bool },
    /// An index in which nulls do not match, and whose keys are likely to be unique.
    Join,
}

/// The kernels of one grouping, and how they lay out its table.
pub(crate) struct GroupKernels<'a> {
    grouping: &'a Grouping,
    encoding: Arc<Encoding>,
    accumulators: Accumulators,
    /// Whether the `finish` kernel writes the values of the only key, rather than the number of a row that has them.
    pub(crate) gives_key: bool,
    /// Whether the first key may be null.
    key_may_be_null: bool,
    slot_words: usize,
    expects_many_groups: bool,
    pub(crate) build: Kernel,
    pub(crate) estimate: Kernel,
    pub(crate) finish: Kernel,
}

impl<'a> GroupKernels<'a> {
    pub(crate) fn new(grouping: &'a Grouping, purpose: Purpose) -> Result<Self> {
        let (program, nullable) = (&grouping.program, nullable_nodes(&grouping.program));
        let nullable: Vec<_> = program.outputs.iter().map(|output| nullable[output.node]).collect();
        let keys: Vec<_> = grouping.keys.clone().map(|key| (grouping.type_of(key), nullable[key])).collect();
        let encoding =
            Encoding::new(&keys, !matches!(purpose, Purpose::Index { nulls_match: false } | Purpose::Join));
        let accumulators = Accumulators::of(grouping, &nullable);

        // Equal floats may differ in their bits, so a group must take its keys from its first row.
        let output_keys = if let Purpose::Aggregate(keys) = purpose { keys.columns() } else { &[] };
        let has_floats = output_keys.iter().any(|key| value_type(key.data_type()).is_floating());
        let key_type = match output_keys {
            [key]
                if key.data_type().is_primitive() && !has_floats && encoding.format != KeyFormat::Hashed =>
            {
                Some(cuda_type(key.data_type()))
            }
            _ => None,
        };
        let finds_first_rows = !matches!(purpose, Purpose::Aggregate(_))
            || has_floats
            || encoding.format == KeyFormat::Bits64 && key_type.is_none();
        let constants = format!(
            "{}constexpr bool HAS_PREDICATE = {}, FINDS_FIRST_ROWS = {finds_first_rows}, GIVES_KEY = {};\n\
             constexpr int HOT_WORDS = {}, COLD_WORDS = {}, MEASURES = {}, PER_THREAD = {};\n\
             constexpr f64 HUGE_FLOAT = {HUGE_FLOAT:e}, HUGE_SCALE = {HUGE_SCALE:e};\nusing KeyValue = {};\n",
            encoding.constants(),
            grouping.has_predicate(),
            key_type.is_some(),
            accumulators.hot_words(),
            accumulators.cold_words(),
            grouping.measures.len(),
            if encoding.format == KeyFormat::Hashed {
                1
            } else {
                rows_per_thread(program, false).min(max_rows_per_thread(&accumulators))
            },
            key_type.unwrap_or("u32"),
        );
        let passes = if grouping.has_predicate() { "row.value0.valid && row.value0.value" } else { "true" };
        // Only an aggregate gains enough speed to justify one kernel for columns with nulls and another for columns
        // without.
        let head = rows_source(program, matches!(purpose, Purpose::Aggregate(_)))? + &constants;
        let tail = format!(
            "{}{}__device__ __forceinline__ bool passes(const Row& row) {{ return {passes}; }}\n",
            encoding.functions(grouping.keys.start),
            accumulators.functions()
        );
        let kernel = |name, declare: fn(&mut Declarations), kernel_source: &str| {
            let parts = [
                &head,
                hash_table::SOURCE,
                source!("states.cuh", "accumulators.cuh", "moments.cuh"),
                &tail,
                source!("../fetch.cuh", "rows.cuh"),
                kernel_source,
            ];
            cached_kernel(name, &[&head, &tail], declare, &parts)
        };
        Ok(Self {
            grouping,
            expects_many_groups: matches!(purpose, Purpose::Join),
            build: kernel("cuarrow_build_groups", declare::<Build>, source!("cache.cuh", "build.cu")),
            estimate: kernel("cuarrow_estimate_groups", declare::<Estimate>, source!("estimate.cu")),
            finish: kernel("cuarrow_finish_groups", declare_finish, source!("../store.cuh", "finish.cu")),
            slot_words: 1
                + usize::from(encoding.format == KeyFormat::Bits64 && finds_first_rows)
                + accumulators.hot_words(),
            gives_key: key_type.is_some(),
            key_may_be_null: keys.first().is_some_and(|&(_, may_be_null)| may_be_null),
            encoding: encoding.into(),
            accumulators,
        })
    }
}

/// A limit on the rows that a thread handles at once. The code that adds a row is compiled once for each of them.
fn max_rows_per_thread(accumulators: &Accumulators) -> usize {
    match accumulators.hot_words() {
        ..=2 => 4,
        3..=4 => 2,
        _ => 1,
    }
}

/// Declares a kernel's parameters, and what the hash table needs.
fn declare<P: Param>(declarations: &mut Declarations) {
    Key::declare(declarations);
    hash_table::Addressing::declare(declarations);
    P::declare(declarations);
}

fn declare_finish(declarations: &mut Declarations) {
    declare::<Finish>(declarations);
    Targets::declare(declarations);
}
