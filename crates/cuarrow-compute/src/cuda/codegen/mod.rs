//! Running a program as one generated kernel. The kernel passes each row's outputs to a *sink*. One sink stores them
//! in arrays, for all rows or for those that a mask keeps. Another adds them to their [`groups`].

pub(crate) mod groups;
mod source;
mod store;

use std::collections::HashMap;

use cuarrow_base::{Mutex, PerProcess};
use cuarrow_column::DeviceArray;
use cuarrow_memory::{ExecContext, Resource, Result};

use self::source::{Operands, cuda_type, rows_source};
use self::store::{OutputArray, Targets};
use super::primitives::builtin::{prelude, source};
use super::primitives::faults::Faults;
use super::primitives::selection::{KeptRows, Mask};
use crate::kernel::{Declarations, THREADS};
use crate::plan::{Action, CastMode, Failure, Node, Operator, Program};
use crate::{Kernel, Param};

/// The outputs of the programs in every row.
///
/// # Safety
///
/// The programs' inputs are validated, and those that are columns have `rows` rows.
pub(crate) unsafe fn evaluate(
    programs: &[Program],
    rows: usize,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<DeviceArray>> {
    // SAFETY: the caller's promise.
    unsafe { run(programs, rows, None, ctx, out) }
}

/// The outputs of the programs in the rows that `mask` keeps, or in every row if there is no mask.
///
/// # Safety
///
/// As [`evaluate`], and the mask has `rows` rows too.
pub(super) unsafe fn run(
    programs: &[Program],
    rows: usize,
    mask: Option<&Mask>,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<DeviceArray>> {
    let (len, mut results) = (mask.map_or(rows, |mask| mask.count), Vec::new());
    for program in programs {
        let (kernel, operands, nullable) =
            (kernel(program, mask.is_some())?, Operands::of(program, ctx)?, nullable_nodes(program));
        let mut faults = fault_slots_for(program, ctx)?;
        // SAFETY: the kernel writes every value, and every word of a bitmap.
        let allocate =
            |node: usize| unsafe { OutputArray::new(program.type_of(node), len, nullable[node], ctx, out) };
        let mut outputs =
            program.outputs.iter().map(|output| allocate(output.node)).collect::<Result<Vec<_>>>()?;
        let targets = Targets::of(&mut outputs, &mut faults);
        let launch = kernel.launch(ctx).arg(&operands).arg(&targets);
        // SAFETY: the kernel was made for these operands and targets, and reads only the rows that the caller vouches
        // for. It reports a fault only for a node that can fail.
        unsafe {
            match mask {
                Some(mask) => launch.arg(&mask.kept()).run_blocks(mask.tiles(), THREADS),
                None => {
                    // A thread takes `per_thread` rows. But an input that would not fill one block that way gets a
                    // thread for each row.
                    let per_thread = rows_per_thread(program, false);
                    launch
                        .arg(rows)
                        .run_over((rows / per_thread).max(rows.min(per_thread * THREADS as usize)))
                }
            }
        }?;
        drop(targets);
        check_faults(program, faults, ctx)?;
        results.extend(outputs.into_iter().map(OutputArray::finish).collect::<Result<Vec<_>>>()?);
    }
    Ok(results)
}

/// A fault slot for each output of a program, or no slots if the program cannot fail.
fn fault_slots_for(program: &Program, ctx: &ExecContext) -> Result<Faults> {
    Faults::new(if program.nodes.iter().any(can_fail) { program.outputs.len() } else { 0 }, ctx)
}

/// Fails with the error of the first output that reported a fault, if any did.
fn check_faults(program: &Program, faults: Faults, ctx: &ExecContext) -> Result<()> {
    let Some((slot, fault)) = faults.first(ctx)? else { return Ok(()) };
    // This decodes a `Fault` of operators.cuh.
    let failure = Failure { node: fault.cause as usize / 2, is_zero_divisor: fault.cause % 2 == 1 };
    Err(program.error_for(&program.outputs[slot], failure, fault.row))
}

/// The kernel that evaluates a program and stores its outputs.
pub(crate) fn kernel(program: &Program, has_mask: bool) -> Result<Kernel> {
    let generated = format!(
        "{}constexpr int PER_THREAD = {};\nusing RowSelection = {};\n",
        rows_source(program, false)?,
        rows_per_thread(program, has_mask),
        if has_mask { "KeptRows" } else { "i64" }
    );
    let declare = |declarations: &mut Declarations| {
        _ = [Targets::declare, KeptRows::declare].map(|one| one(declarations))
    };
    Ok(cached_kernel(
        "cuarrow_evaluate",
        &[&generated],
        declare,
        &[&generated, source!("fetch.cuh", "store.cuh", "sinks.cu")],
    ))
}

/// The kernel whose source is the structs that `declare` adds, the operators, and then the `parts`. It is cached by
/// its name and by `generated`, which must include every part that differs between kernels of that name.
fn cached_kernel(name: &str, generated: &[&str], declare: fn(&mut Declarations), parts: &[&str]) -> Kernel {
    static KERNELS: PerProcess<Mutex<HashMap<String, Kernel>>> = PerProcess::new();
    let key = [name, &generated.concat()].concat();
    let mut kernels = KERNELS.get().lock();
    let kernel = kernels.entry(key).or_insert_with(|| {
        let mut declarations = prelude();
        declare(&mut declarations);
        let operators = source!("operators.cuh", "functions.cuh");
        Kernel::from_source(name, [&declarations.into_source(), operators, &parts.concat()].concat())
    });
    kernel.clone()
}

/// How many rows a thread calculates at once. Each row takes registers for its inputs, and makes the kernel slower to
/// compile. Strings take the most registers, and a mask leaves a block with fewer rows to divide among its threads.
fn rows_per_thread(program: &Program, has_mask: bool) -> usize {
    let inputs = || program.nodes.iter().filter(|node| matches!(node.action, Action::Input(_)));
    let bytes: usize = inputs().map(|node| node.data_type.primitive_width().unwrap_or(8)).sum();
    let has_text = inputs().any(|node| cuda_type(&node.data_type) == "Bytes");
    match (program.nodes.len(), bytes) {
        (..=32, ..=64) if !has_mask && !has_text => 4,
        (..=32, ..=128) => 2,
        _ => 1,
    }
}

fn can_fail(node: &Node) -> bool {
    matches!(
        node.action,
        Action::Apply(Operator::Arithmetic { checked: true, .. }) | Action::Cast(CastMode::Fail)
    )
}

/// Whether each node may be null.
fn nullable_nodes(program: &Program) -> Vec<bool> {
    let mut nullable: Vec<bool> = Vec::new();
    for node in &program.nodes {
        let mut operands = node.operands.iter().map(|&operand| nullable[operand]);
        let own = match &node.action {
            Action::Input(position) => program.may_be_null(&program.inputs[*position]),
            Action::Literal(value) => value.0.logical_null_count() > 0,
            Action::Cast(CastMode::Null) => true,
            Action::Apply(Operator::IsNull) | Action::IsIn(_) => false,
            Action::Apply(Operator::FillNull) => operands.all(|nullable| nullable),
            Action::Apply(Operator::IfElse) => operands.skip(1).any(|nullable| nullable),
            _ => operands.any(|nullable| nullable),
        };
        nullable.push(own);
    }
    nullable
}
