//! Running a program as one kernel. Its source holds only the program's shape and types.

use std::cmp::Ordering;
use std::collections::HashMap;
use std::fmt::Write;

use arrow_schema::DataType;
use cuarrow_column::__private::Layout;
use cuarrow_column::DeviceArray;
use cuarrow_memory::__private::{Mutex, PerProcess};
use cuarrow_memory::{BufferMut, ExecContext, Resource, Result};

use super::expr::{Arithmetic, Misfit, Operator};
use super::program::{Action, Failure, Node, Program, is_comparable};
use crate::columns::{may_have_nulls, unsupported};
use crate::cuda::column::Column;
use crate::cuda::kernels::source;
use crate::cuda::scratch::{Faults, Words, bitmap, store_bytes, values};
use crate::kernel::Kernel;
use crate::order::key::{value_type, values_of};
use crate::views::element_of;

/// Kernels take just under 32 KiB of arguments.
const MOST_WORDS: usize = 4000;

/// # Safety
///
/// The program's columns are validated, and each has `rows` rows.
pub(super) unsafe fn run(
    program: &Program,
    rows: usize,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<DeviceArray> {
    let (kernel, each) = kernel(program)?;
    let levels = program
        .columns
        .iter()
        .flat_map(|(_, input)| [input, values_of(input)].into_iter().take(levels(input.data_type())));
    let columns = levels.map(|level| Column::of(level, ctx)).collect::<Result<Vec<_>>>()?;
    let (literals, text) = literals(program);
    let text = store_bytes(&text, ctx, ctx.temp())?;
    let mut faults = program.nodes.iter().any(can_fail).then(|| Faults::new(1, ctx)).transpose()?;

    // SAFETY: the kernel was made for these columns and literals, and reads `rows` rows of each. It writes every value
    // and every word of a bitmap, and reports a fault only for a node that can fail.
    let (result, validity) = unsafe {
        let width = program.result().primitive_width();
        let mut result =
            width.map_or_else(|| bitmap(rows, ctx, out), |width| values(rows, width, ctx, out))?;
        let mut validity = may_be_null(program).then(|| bitmap(rows, ctx, out)).transpose()?;
        let launch = columns
            .iter()
            .fold(kernel.launch(ctx).arg(&text).and(Words(literals)), |launch, column| launch.and(column));
        let launch = launch.arg(rows).arg(&mut result).arg(validity.as_mut());
        launch.arg(faults.as_mut().map(|faults| &mut faults.0)).run_over(rows.div_ceil(each))?;
        (result.freeze(), validity.map(BufferMut::freeze))
    };
    if let Some((_, fault)) = faults.map(|faults| faults.first(ctx)).transpose()?.flatten() {
        // As `Fault` in operators.cuh.
        return Err(program
            .explain(Failure { node: fault.cause / 2, is_zero_divisor: fault.cause % 2 == 1 }, fault.row));
    }
    DeviceArray::try_new(program.result().clone(), rows, validity, [result], [])
}

fn can_fail(node: &Node) -> bool {
    matches!(
        node.action,
        Action::Apply(Operator::Arithmetic { checked: true, .. }) | Action::Cast(Misfit::Fail)
    )
}

/// The kernel, and the rows that each of its threads has in flight.
pub(super) fn kernel(program: &Program) -> Result<(Kernel, usize)> {
    static KERNELS: PerProcess<Mutex<HashMap<String, Kernel>>> = PerProcess::new();
    let each = if program.nodes.len() <= 32 { 4 } else { 1 };
    let mut kernels = KERNELS.get().lock();
    let kernel = kernels.entry(specialisation(program, each)?).or_insert_with_key(|specialisation| {
        let parts =
            [source!("numbers.cuh", "operators.cuh"), specialisation, include_str!("../kernels/evaluate.cu")];
        Kernel::from_source("evaluate", parts.concat())
    });
    Ok((kernel.clone(), each))
}

fn specialisation(program: &Program, each: usize) -> Result<String> {
    let (mut body, mut firsts, mut columns, mut words) = (String::new(), Vec::new(), 0, 0);
    for (_, column) in &program.columns {
        // Where it starts among the operands.
        firsts.push(columns);
        columns += levels(column.data_type());
    }
    for (index, node) in program.nodes.iter().enumerate() {
        let names = |prefix| {
            [0, 1, 2].map(|at| node.operands.get(at).map_or("0".into(), |node| format!("{prefix}{node}")))
        };
        let ([a, b, c], [fault_a, fault_b, fault_c], own) =
            (names("v"), names("fault"), value_in_cuda(&node.data_type));
        // A fault goes only where its value does.
        let inherited = match node.action {
            Action::Apply(Operator::IfElse) => format!("{a}.valid && {a}.value ? {fault_b} : {fault_c}"),
            Action::Apply(Operator::FillNull) => format!("{a}.valid ? 0 : {fault_b}"),
            _ => fault_b,
        };
        _ = writeln!(body, "  Fault fault{index} = {fault_a} ? {fault_a} : {inherited};");
        let value = match &node.action {
            Action::Column(place) => read(program.columns[*place].1.data_type(), firsts[*place], "row")?,
            Action::Literal(_) => {
                let at = words;
                words += literal_words(&node.data_type);
                match own {
                    "Bytes" => format!(
                        "{{{{in.text + in.words[{at} + 1], i64(in.words[{at} + 2])}}, in.words[{at}] != 0}}"
                    ),
                    _ => format!("literal<{own}>(in.words + {at})"),
                }
            }
            Action::Cast(Misfit::Fail) => format!("cast_or_fail<{own}>({a}, {index}, fault{index})"),
            Action::Cast(Misfit::Null) => format!("cast_or_null<{own}>({a})"),
            Action::Cast(Misfit::Round) => format!("{{convert<{own}>({a}.value).value, {a}.valid}}"),
            Action::Relabel => a,
            Action::Rescale(power) => format!("{{rescale<{power}>({a}.value), {a}.valid}}"),
            Action::Negate => format!("negate({a})"),
            Action::Truncate => format!("{{from_f64<{own}>(trunc(to_f64({a}.value))), {a}.valid}}"),
            Action::Apply(Operator::Arithmetic { operation, checked }) => {
                format!("arithmetic<{}, {checked}>({a}, {b}, {index}, fault{index})", name_of(*operation))
            }
            Action::Apply(Operator::Compare(comparison)) => {
                // As `Relation` in operators.cuh.
                let relations = [Some(Ordering::Less), Some(Ordering::Equal), Some(Ordering::Greater), None];
                let wanted: u32 =
                    (0..4).filter(|&bit| comparison.holds(relations[bit])).map(|bit| 1 << bit).sum();
                format!("{{(relate({a}.value, {b}.value) & {wanted}) != 0, {a}.valid && {b}.valid}}")
            }
            Action::Apply(Operator::And) => format!("both({a}, {b})"),
            Action::Apply(Operator::Or) => format!("either({a}, {b})"),
            Action::Apply(Operator::Not) => format!("{{!{a}.value, {a}.valid}}"),
            Action::Apply(Operator::IsNull) => format!("{{!{a}.valid, true}}"),
            Action::Apply(Operator::FillNull) => format!("{a}.valid ? {a} : {b}"),
            Action::Apply(Operator::IfElse) => format!("{a}.valid && {a}.value ? {b} : {c}"),
        };
        _ = writeln!(body, "  Maybe<{own}> v{index} = {value};");
    }
    if words + columns * Column::WORDS > MOST_WORDS {
        return Err(unsupported(
            "the expression has more than 32,000 bytes of operands: a column takes 48, and a literal 16 or more",
        ));
    }
    let array =
        |declaration: &str, len| if len > 0 { format!(" {declaration}[{len}];") } else { String::new() };
    Ok(format!(
        "#line 1 \"expression\"\nstruct Operands {{ const u8* text;{}{} }};\nusing Output = {};\nconstexpr int EACH = {each};\n\
         __device__ __forceinline__ Maybe<Output> expression(const Operands& in, i64 row, Fault& fault) {{\n\
         {body}  fault = fault{last};\n  return v{last};\n}}\n",
        array("u64 words", words),
        array("Column columns", columns),
        value_in_cuda(program.result()),
        last = program.nodes.len() - 1,
    ))
}

/// Reads a row of the column at a position among the operands.
fn read(data_type: &DataType, column: usize, row: &str) -> Result<String> {
    let (own, arguments) = (value_in_cuda(data_type), format!("in.columns[{column}], {row}"));
    Ok(match (Layout::of(data_type)?, data_type) {
        (_, DataType::Dictionary(_, values)) => {
            let key =
                format!("load_unsigned(in.columns[{column}].values, in.columns[{column}].width, {row})");
            format!(
                "in.columns[{column}].validity[{row}] ? {} : Maybe<{own}>{{}}",
                read(values, column + 1, &key)?
            )
        }
        _ if !is_comparable(data_type) => format!("read_validity({arguments})"),
        (Layout::Bytes(width), _) => format!("read_bytes<OFFSETS, {width}>({arguments})"),
        (Layout::Views, _) => format!("read_bytes<VIEWS, 0>({arguments})"),
        (_, DataType::FixedSizeBinary(_)) => format!("read_bytes<FIXED, 0>({arguments})"),
        _ => format!("read<{own}>({arguments})"),
    })
}

/// The columns that a kernel takes for one of this type.
fn levels(data_type: &DataType) -> usize {
    if let DataType::Dictionary(..) = data_type { 2 } else { 1 }
}

fn value_in_cuda(data_type: &DataType) -> &'static str {
    match value_type(data_type) {
        // Only its nulls are read.
        other if !is_comparable(other) => "bool",
        DataType::Float16 => "f16",
        DataType::Decimal128(..) => "Wide<2>",
        DataType::Decimal256(..) => "Wide<4>",
        other => element_of(other).unwrap_or("Bytes"),
    }
}

/// A literal has a word for its validity, and then its value or the place of its bytes in the text.
fn literal_words(data_type: &DataType) -> usize {
    1 + if value_in_cuda(data_type) == "Bytes" {
        2
    } else {
        data_type.primitive_width().unwrap_or(1).div_ceil(8)
    }
}

/// The words of all literals, and the text that those of strings point into.
fn literals(program: &Program) -> (Vec<usize>, Vec<u8>) {
    let (mut words, mut text) = (Vec::new(), Vec::new());
    for node in &program.nodes {
        let Action::Literal(value) = &node.action else { continue };
        let (end, bytes) = (words.len() + literal_words(&node.data_type), value.bytes());
        words.push(usize::from(value.0.logical_null_count() == 0));
        if value_in_cuda(&node.data_type) == "Bytes" {
            words.extend([text.len(), bytes.len()]);
            text.extend(bytes);
        } else if is_comparable(&node.data_type) {
            words.extend(
                bytes.chunks(8).map(|word| word.iter().rfold(0, |high, &byte| high << 8 | usize::from(byte))),
            );
        }
        words.resize(end, 0);
    }
    (words, text)
}

/// Whether the result needs validity bits.
fn may_be_null(program: &Program) -> bool {
    let mut nullable: Vec<bool> = Vec::new();
    for node in &program.nodes {
        let mut operands = node.operands.iter().map(|&operand| nullable[operand]);
        let own = match &node.action {
            Action::Column(place) => [&program.columns[*place].1, values_of(&program.columns[*place].1)]
                .into_iter()
                .any(may_have_nulls),
            Action::Literal(value) => value.0.logical_null_count() > 0,
            Action::Cast(Misfit::Null) => true,
            Action::Apply(Operator::IsNull) => false,
            Action::Apply(Operator::FillNull) => operands.all(|nullable| nullable),
            Action::Apply(Operator::IfElse) => operands.skip(1).any(|nullable| nullable),
            _ => operands.any(|nullable| nullable),
        };
        nullable.push(own);
    }
    nullable.last() == Some(&true)
}

fn name_of(operation: Arithmetic) -> &'static str {
    match operation {
        Arithmetic::Add => "ADD",
        Arithmetic::Subtract => "SUBTRACT",
        Arithmetic::Multiply => "MULTIPLY",
        Arithmetic::Divide => "DIVIDE",
        Arithmetic::Remainder => "REMAINDER",
        Arithmetic::FloorDivide => "FLOOR_DIVIDE",
        Arithmetic::Modulo => "MODULO",
    }
}
