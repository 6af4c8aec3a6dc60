//! Generating the C++ of a program. The source depends only on the program's shape and types. Its columns and the
//! values of its literals are passed at run time, as [`Operands`].

use std::cmp::Ordering;
use std::fmt::Write;

use arrow_schema::{DataType, IntervalUnit};
use cuarrow_column::parts::Layout;
use cuarrow_memory::{Buffer, ExecContext, Result};

use crate::errors::unsupported;
use crate::kernel::buffers::{as_word, upload_bytes};
use crate::kernel::column::Column;
use crate::kernel::{Arguments, Declarations, Param, element_of};
use crate::plan::order::{value_type, values_of};
use crate::plan::{Action, Arithmetic, CastMode, Member, Operator, Program, Search, is_comparable};

/// Kernels take just under 32 KiB of arguments.
const MAX_ARGUMENT_WORDS: usize = 4000;
/// A set has three words: whether it has a null, the position of its members in the constant bytes, and their number.
const SET_WORDS: usize = 3;

/// The kernel argument with all that a program reads. Its size depends on the program, so [`rows_source`] declares
/// its C++ struct.
pub(super) struct Operands {
    /// The bytes of string literals and of sets.
    constant_bytes: Buffer,
    words: Vec<u64>,
    columns: Vec<Column>,
}

impl Operands {
    pub(super) fn of(program: &Program, ctx: &ExecContext) -> Result<Self> {
        let arrays = program.inputs.iter().map(|input| &input.array);
        let arrays =
            arrays.flat_map(|array| [array, values_of(array)].into_iter().take(levels(array.data_type())));
        let columns = arrays.map(|level| Column::of(level, ctx)).collect::<Result<_>>()?;
        let (words, constant_bytes) = constants(program);
        Ok(Self { constant_bytes: upload_bytes(&constant_bytes, ctx, ctx.temp())?, words, columns })
    }
}

impl Param for Operands {
    fn declare(_: &mut Declarations) -> String {
        "Operands".into()
    }

    fn write(&self, arguments: &mut Arguments) {
        self.constant_bytes.write(arguments);
        self.words.iter().for_each(|word| word.write(arguments));
        self.columns.iter().for_each(|column| column.write(arguments));
    }
}

/// The C++ that declares `Operands`, and three steps for one row: `fetch` loads the row's `Inputs`, `calculate` makes
/// the `Row` of its outputs, and `emit` passes those outputs to a sink.
///
/// If `skips_absent_bitmaps` is set, the source has no code for the nulls of an input that cannot have any.
pub(super) fn rows_source(program: &Program, skips_absent_bitmaps: bool) -> Result<String> {
    let (mut inputs, mut reads, mut columns) = (String::new(), String::new(), 0);
    for (position, input) in program.inputs.iter().enumerate() {
        let (data_type, row) = (input.array.data_type(), if input.is_scalar() { "0" } else { "row" });
        _ = write!(inputs, " Nullable<{}> input{position};", cuda_type(data_type));
        _ = match read(data_type, columns, row)? {
            read if skips_absent_bitmaps && !program.may_be_null(input) => {
                write!(reads, " {{({read}).value, true}},")
            }
            read => write!(reads, " {read},"),
        };
        columns += levels(data_type);
    }
    let (mut body, mut words) = (String::new(), 0);
    for (index, node) in program.nodes.iter().enumerate() {
        let names = |prefix| {
            [0, 1, 2].map(|at| node.operands.get(at).map_or("0".into(), |node| format!("{prefix}{node}")))
        };
        let ([a, b, c], [fault_a, fault_b, fault_c], type_name) =
            (names("v"), names("fault"), cuda_type(&node.data_type));
        // A node inherits an operand's fault only if it uses that operand's value.
        let inherited = match node.action {
            Action::Apply(Operator::IfElse) => format!("{a}.valid && {a}.value ? {fault_b} : {fault_c}"),
            Action::Apply(Operator::FillNull) => format!("{a}.valid ? 0 : {fault_b}"),
            _ => fault_b,
        };
        _ = writeln!(body, "  Fault fault{index} = {fault_a} ? {fault_a} : {inherited};");
        let value = match &node.action {
            Action::Input(position) => format!("inputs.input{position}"),
            Action::IsIn(_) => {
                words += SET_WORDS;
                format!("is_in({a}, in.constant_bytes, in.words + {})", words - SET_WORDS)
            }
            Action::Abs => format!("magnitude({a})"),
            Action::Apply(Operator::Search(search)) => {
                let function = match search {
                    Search::StartsWith => "starts_with",
                    Search::EndsWith => "ends_with",
                    Search::Contains => "contains",
                };
                format!(
                    "{{{a}.valid && {b}.valid && {function}({a}.value, {b}.value), {a}.valid && {b}.valid}}"
                )
            }
            Action::Literal(_) => {
                let at = words;
                words += literal_words(&node.data_type);
                match type_name {
                    "Bytes" => format!(
                        "{{{{in.constant_bytes + in.words[{at} + 1], i64(in.words[{at} + 2])}}, in.words[{at}] != 0}}"
                    ),
                    _ => format!("literal<{type_name}>(in.words + {at})"),
                }
            }
            Action::Cast(CastMode::Fail) => format!("cast_or_fail<{type_name}>({a}, {index}, fault{index})"),
            Action::Cast(CastMode::Null) => format!("cast_or_null<{type_name}>({a})"),
            Action::Cast(CastMode::Round) => format!("{{convert<{type_name}>({a}.value).value, {a}.valid}}"),
            Action::Reinterpret => a,
            Action::Rescale(power) => format!("{{rescale<{type_name}, {power}>({a}.value), {a}.valid}}"),
            Action::Negate => format!("negate({a})"),
            Action::Truncate => format!("{{from_f64<{type_name}>(trunc(to_f64({a}.value))), {a}.valid}}"),
            Action::Apply(Operator::Arithmetic { operation, checked }) => {
                format!("arithmetic<{}, {checked}>({a}, {b}, {index}, fault{index})", name_of(*operation))
            }
            Action::Apply(Operator::Compare(comparison)) => {
                // The bits are in the order of `Relation` in operators.cuh.
                let relations = [Some(Ordering::Less), Some(Ordering::Equal), Some(Ordering::Greater), None];
                let wanted: u32 =
                    (0..4).filter(|&bit| comparison.holds(relations[bit])).map(|bit| 1 << bit).sum();
                format!("{{holds<{wanted}>({a}.value, {b}.value), {a}.valid && {b}.valid}}")
            }
            Action::Apply(Operator::And) => format!("both({a}, {b})"),
            Action::Apply(Operator::Or) => format!("either({a}, {b})"),
            Action::Apply(Operator::Not) => format!("{{!{a}.value, {a}.valid}}"),
            Action::Apply(Operator::IsNull) => format!("{{!{a}.valid, true}}"),
            Action::Apply(Operator::FillNull) => format!("{a}.valid ? {a} : {b}"),
            Action::Apply(Operator::IfElse) => format!("{a}.valid && {a}.value ? {b} : {c}"),
        };
        _ = writeln!(body, "  Nullable<{type_name}> v{index} = {value};");
    }
    if words + columns * <Column as Param>::WORDS > MAX_ARGUMENT_WORDS {
        return Err(unsupported(
            "the expression has more than 32,000 bytes of operands: a column takes 48, and a literal 16 or more",
        ));
    }
    let array =
        |declaration: &str, len| if len > 0 { format!(" {declaration}[{len}];") } else { String::new() };
    let mut lines = [String::new(), String::new(), String::new()];
    for (index, output) in program.outputs.iter().enumerate() {
        let (node, type_name) = (output.node, cuda_type(program.type_of(output.node)));
        _ = write!(lines[0], " Nullable<{type_name}> value{index}; Fault fault{index};");
        _ = write!(lines[1], " v{node}, fault{node},");
        _ = write!(lines[2], " sink.put({index}, row.value{index}, row.fault{index});");
    }
    let [fields, results, emits] = lines;
    Ok(format!(
        "#line 1 \"expression\"\nstruct Operands {{ const u8* constant_bytes;{}{} }};\nstruct Inputs {{{inputs} }};\n\
         struct Row {{{fields} }};\n\
         __device__ __forceinline__ Inputs fetch(const Operands& in, RowNumber row) {{ return {{{reads} }}; }}\n\
         __device__ __forceinline__ Row calculate(const Operands& in, const Inputs& inputs) {{\n{body}  return {{{results} }};\n}}\n\
         template <class Sink>\n__device__ __forceinline__ void emit(const Row& row, const Sink& sink) {{{emits} }}\n",
        array("u64 words", words),
        array("Column columns", columns),
    ))
}

/// The C++ that reads `row` from the column at a position in `Operands::columns`.
fn read(data_type: &DataType, column: usize, row: &str) -> Result<String> {
    let (type_name, arguments) = (cuda_type(data_type), format!("in.columns[{column}], {row}"));
    Ok(match (Layout::of(data_type)?, data_type) {
        (_, DataType::Dictionary(_, values)) => {
            let key =
                format!("load_unsigned(in.columns[{column}].values, in.columns[{column}].width, {row})");
            format!(
                "in.columns[{column}].validity[{row}] ? {} : Nullable<{type_name}>{{}}",
                read(values, column + 1, &key)?
            )
        }
        _ if !has_readable_values(data_type) => format!("read_validity({arguments})"),
        (Layout::Bytes(width), _) => format!("read_bytes<Kind::Offsets, {width}>({arguments})"),
        (Layout::Views, _) => format!("read_bytes<Kind::Views, 0>({arguments})"),
        (_, DataType::FixedSizeBinary(_)) => format!("read_bytes<Kind::Fixed, 0>({arguments})"),
        _ => format!("read<{type_name}>({arguments})"),
    })
}

/// The number of `Column`s that a kernel takes for an input of this type.
fn levels(data_type: &DataType) -> usize {
    if let DataType::Dictionary(..) = data_type { 2 } else { 1 }
}

/// The C++ type of a value of this type.
pub(super) fn cuda_type(data_type: &DataType) -> &'static str {
    match value_type(data_type) {
        // Only the nulls of such a column are read.
        other if !has_readable_values(other) => "bool",
        // Intervals are used only as keys, so they need equality but no order.
        DataType::Interval(IntervalUnit::DayTime) => "u64",
        DataType::Interval(IntervalUnit::MonthDayNano) => "WideInt<2>",
        DataType::Float16 => "f16",
        DataType::Decimal128(..) => "WideInt<2>",
        DataType::Decimal256(..) => "WideInt<4>",
        other => element_of(other).unwrap_or("Bytes"),
    }
}

fn has_readable_values(data_type: &DataType) -> bool {
    is_comparable(data_type) || matches!(data_type, DataType::Interval(_))
}

/// The number of words that a literal takes: one for its validity, and then its value, or the position and the length
/// of its bytes.
fn literal_words(data_type: &DataType) -> usize {
    1 + if cuda_type(data_type) == "Bytes" { 2 } else { data_type.primitive_width().unwrap_or(1).div_ceil(8) }
}

/// The words of all literals and sets, and the bytes that those words point into.
fn constants(program: &Program) -> (Vec<u64>, Vec<u8>) {
    let (mut words, mut constant_bytes) = (Vec::new(), Vec::new());
    for node in &program.nodes {
        match &node.action {
            Action::Literal(value) => {
                let (end, bytes) = (words.len() + literal_words(&node.data_type), value.bytes());
                words.push(u64::from(value.0.logical_null_count() == 0));
                if cuda_type(&node.data_type) == "Bytes" {
                    words.extend([constant_bytes.len() as u64, bytes.len() as u64]);
                    constant_bytes.extend(bytes);
                } else if is_comparable(&node.data_type) {
                    words.extend(bytes.chunks(8).map(as_word));
                }
                words.resize(end, 0);
            }
            Action::IsIn(set) => {
                constant_bytes.resize(constant_bytes.len().next_multiple_of(8), 0);
                words.extend([set.has_null.into(), constant_bytes.len() as u64, set.members.len() as u64]);
                write_members(&set.members, &mut constant_bytes);
            }
            _ => {}
        }
    }
    (words, constant_bytes)
}

/// Appends a word for each member: the member itself, or the position at which its bytes end. Those bytes follow the
/// words.
fn write_members(members: &[Member], constant_bytes: &mut Vec<u8>) {
    let mut all = Vec::<u8>::new();
    for member in members {
        let word = match member {
            Member::Word(word) => *word,
            Member::Bytes(bytes) => {
                all.extend(bytes.iter());
                all.len() as u64
            }
        };
        constant_bytes.extend(word.to_ne_bytes());
    }
    constant_bytes.extend(all);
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
