//! Running a program as one kernel. A sink takes each row's outputs: it stores all rows, or those that a mask keeps.

mod source;

use std::collections::HashMap;

use cuarrow_column::DeviceArray;
use cuarrow_memory::__private::{Mutex, PerProcess};
use cuarrow_memory::{BufferMut, ExecContext, Resource, Result};

use self::source::{Operands, rows_source, value_in_cuda};
use super::primitives::builtin::{prelude, source};
use super::primitives::faults::{Faults, Reporter};
use super::primitives::selection::{Kept, Mask};
use crate::kernel::buffers::{bitmap, values};
use crate::kernel::column::may_read_as_null;
use crate::kernel::{THREADS, Table};
use crate::plan::{Action, Failure, Misfit, Node, Operator, Program};
use crate::{Kernel, Out, Param, kernel_params};

kernel_params! {
    struct Target<'a> {
        values: Out<'a, u8>,
        /// There is none if no row can be null.
        validity: Out<'a, u32>,
    }

    struct Targets<'a> {
        columns: Table<Target<'a>, { Program::MOST_OUTPUTS }>,
        /// It has a slot for each output, unless none can fail.
        faults: Reporter<'a>,
    }
}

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

/// The outputs of the programs, in the rows that a mask keeps, or in all.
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
            (kernel(program, mask.is_some())?, Operands::of(program, ctx)?, nullable(program));
        let mut faults =
            Faults::new(if program.nodes.iter().any(can_fail) { program.outputs.len() } else { 0 }, ctx)?;
        // SAFETY: the kernel writes every value, and every word of a bitmap.
        let allocate = |node: usize| unsafe {
            let width = program.type_of(node).primitive_width();
            let result = width.map_or_else(|| bitmap(len, ctx, out), |width| values(len, width, ctx, out))?;
            Ok((result, nullable[node].then(|| bitmap(len, ctx, out)).transpose()?))
        };
        let mut buffers =
            program.outputs.iter().map(|output| allocate(output.node)).collect::<Result<Vec<_>>>()?;
        let columns = buffers
            .iter_mut()
            .map(|(values, validity)| Target { values: values.into(), validity: validity.as_mut().into() });
        let targets = Targets { columns: columns.collect(), faults: faults.reporter(0) };
        let launch = kernel.launch(ctx).arg(&operands).arg(&targets);
        // SAFETY: the kernel was made for these operands and targets, and reads only the rows that the caller vouches
        // for. It reports a fault only for a node that can fail.
        unsafe {
            match mask {
                Some(mask) => launch.arg(&mask.kept()).run_blocks(mask.tiles(), THREADS),
                None => {
                    // A thread takes `each` rows, but an input too short to fill one block that way gets a thread for each row.
                    let each = rows_in_flight(program, false);
                    launch.arg(rows).run_over((rows / each).max(rows.min(each * THREADS as usize)))
                }
            }
        }?;
        drop(targets);
        if let Some((slot, fault)) = faults.first(ctx)? {
            // As `Fault` in operators.cuh.
            let failure = Failure { node: fault.cause as usize / 2, is_zero_divisor: fault.cause % 2 == 1 };
            return Err(program.explain(&program.outputs[slot], failure, fault.row));
        }
        for (output, (values, validity)) in program.outputs.iter().zip(buffers) {
            let (data_type, validity) =
                (program.type_of(output.node).clone(), validity.map(BufferMut::freeze));
            results.push(DeviceArray::try_new(data_type, len, validity, [values.freeze()], [])?);
        }
    }
    Ok(results)
}

pub(crate) fn kernel(program: &Program, has_mask: bool) -> Result<Kernel> {
    static KERNELS: PerProcess<Mutex<HashMap<String, Kernel>>> = PerProcess::new();
    let own = format!(
        "{}constexpr int EACH = {};\nusing Picked = {};\n",
        rows_source(program)?,
        rows_in_flight(program, has_mask),
        if has_mask { "Kept" } else { "i64" }
    );
    let mut kernels = KERNELS.get().lock();
    let kernel = kernels.entry(own).or_insert_with_key(|own| {
        let mut declarations = prelude();
        Targets::declare(&mut declarations);
        Kept::declare(&mut declarations);
        let parts = [
            &declarations.into_source(),
            source!("operators.cuh", "functions.cuh"),
            own,
            source!("sinks.cu"),
        ];
        Kernel::from_source("cuarrow_evaluate", parts.concat())
    });
    Ok(kernel.clone())
}

/// How many rows a thread calculates at once. Each takes registers for its inputs, and adds to the time that the
/// kernel takes to compile. Strings take the most registers, and a mask leaves a block fewer rows to share out.
fn rows_in_flight(program: &Program, has_mask: bool) -> usize {
    let inputs = || program.nodes.iter().filter(|node| matches!(node.action, Action::Input(_)));
    let bytes: usize = inputs().map(|node| node.data_type.primitive_width().unwrap_or(8)).sum();
    let has_text = inputs().any(|node| value_in_cuda(&node.data_type) == "Bytes");
    match (program.nodes.len(), bytes) {
        (..=32, ..=64) if !has_mask && !has_text => 4,
        (..=32, ..=128) => 2,
        _ => 1,
    }
}

fn can_fail(node: &Node) -> bool {
    matches!(
        node.action,
        Action::Apply(Operator::Arithmetic { checked: true, .. }) | Action::Cast(Misfit::Fail)
    )
}

/// Whether each node may be null.
fn nullable(program: &Program) -> Vec<bool> {
    let mut nullable: Vec<bool> = Vec::new();
    for node in &program.nodes {
        let mut operands = node.operands.iter().map(|&operand| nullable[operand]);
        let own = match &node.action {
            Action::Input(place) => may_read_as_null(&program.inputs[*place].array),
            Action::Literal(value) => value.0.logical_null_count() > 0,
            Action::Cast(Misfit::Null) => true,
            Action::Apply(Operator::IsNull) | Action::IsIn(_) => false,
            Action::Apply(Operator::FillNull) => operands.all(|nullable| nullable),
            Action::Apply(Operator::IfElse) => operands.skip(1).any(|nullable| nullable),
            _ => operands.any(|nullable| nullable),
        };
        nullable.push(own);
    }
    nullable
}
