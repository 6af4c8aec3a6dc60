//! How the result of an element-wise function is sized and built. `outputs.cuh` has the writers.

use arrow_schema::{DataType, FieldRef};
use cuarrow_column::DeviceArray;
use cuarrow_column::arrow_rs::check_fits;
use cuarrow_column::parts::{Layout, check_type};
use cuarrow_memory::{Buffer, BufferMut, ExecContext, Resource, Result};

use super::inputs::number_of;
use crate::errors::{invalid, unsupported};
use crate::kernel::buffers::{uninit_bitmap, uninit_values};
use crate::ops::offsets;
use crate::{In, Out, kernel_params};

kernel_params! {
    /// The buffers that a launch writes. A pointer is null if this launch, or this output type, does not use it.
    pub(super) struct Results<'a> {
        rows: usize,
        /// The launch that sizes the rows writes only these two. They are the number of bytes or items in each row
        /// and, for a list of strings, the bytes of the row's items.
        lengths: Out<'a, i64>,
        item_lengths: Out<'a, i64>,
        /// The running totals of those two lengths, for the launch that writes the rows.
        offsets: In<'a, u8>,
        item_starts: In<'a, i64>,
        validity: Out<'a, u32>,
        /// Numbers, bits or bytes.
        values: Out<'a, u8>,
        item_validity: Out<'a, u32>,
        item_offsets: Out<'a, u8>,
    }
}

impl Results<'_> {
    fn none(rows: usize) -> Self {
        Self {
            rows,
            lengths: None.into(),
            item_lengths: None.into(),
            offsets: None.into(),
            item_starts: None.into(),
            validity: None.into(),
            values: None.into(),
            item_validity: None.into(),
            item_offsets: None.into(),
        }
    }
}

/// The result type of an element-wise function, and what its source does with nulls.
#[derive(Clone, Debug)]
pub(super) struct Output {
    data_type: DataType,
    layout: OutputLayout,
    calls_null_row: bool,
}

/// How the result is stored. `width` is the width of its offsets.
#[derive(Clone, Debug)]
enum OutputLayout {
    Number(&'static str),
    Bytes { width: usize },
    List { width: usize, field: FieldRef, items: Box<OutputLayout>, has_nulls: bool },
}

impl OutputLayout {
    /// The layout of a type that is not a list. `output` is the whole result type, for the error.
    fn of_item(data_type: &DataType, output: &DataType) -> Result<Self> {
        Ok(match Layout::of(data_type)? {
            Layout::Bytes(width) => Self::Bytes { width },
            _ => Self::Number(
                number_of(data_type)
                    .map_err(|_| unsupported(format!("an element-wise function cannot write {output}")))?,
            ),
        })
    }
}

impl Output {
    pub(super) fn of(data_type: DataType, source: &str) -> Result<Self> {
        check_type(&data_type)?;
        let layout = match (&data_type, Layout::of(&data_type)?) {
            (DataType::List(field) | DataType::LargeList(field), Layout::List(width)) => {
                let has_nulls = source.contains("push_null");
                if has_nulls && !field.is_nullable() {
                    return Err(invalid(format!(
                        "the source calls push_null, and the items of {data_type} cannot be null"
                    )));
                }
                OutputLayout::List {
                    width,
                    field: field.clone(),
                    items: OutputLayout::of_item(field.data_type(), &data_type)?.into(),
                    has_nulls,
                }
            }
            _ => OutputLayout::of_item(&data_type, &data_type)?,
        };
        if matches!(layout, OutputLayout::Number(_))
            && ends_as_statements(source)
            && !source.contains("return")
        {
            return Err(invalid(
                "the source must `return` its value, or be an expression with no `;` at its end",
            ));
        }
        Ok(Self { data_type, layout, calls_null_row: source.contains("null_row") })
    }

    /// Whether the source writes its result with `out.push`, rather than returning it.
    pub(super) fn is_pushed(&self) -> bool {
        !matches!(self.layout, OutputLayout::Number(_))
    }

    /// The C++ that defines `function`, its `Output` type, and its `Writer` if it pushes. A `#line` directive makes
    /// the compiler's messages point into the user's source.
    pub(super) fn function(&self, parameters: &str, source: &str) -> String {
        const NULL_ROW: &str = "auto null_row = [&] { return cuarrow_valid = false, Output(); };";
        let body = format!("\n#line 1 \"expression\"\n{source}\n");
        let writer = match &self.layout {
            OutputLayout::Number(number) => {
                let body = if ends_as_statements(source) {
                    body
                } else {
                    format!("return static_cast<Output>(({body}));")
                };
                return format!(
                    "using Output = {number};\n__device__ Output function(bool& cuarrow_valid, {parameters}) {{ \
                     {NULL_ROW} {body} }}"
                );
            }
            OutputLayout::Bytes { width } => format!("WriteBytes<IS_SIZING, {width}>"),
            OutputLayout::List { width, items, .. } => match **items {
                OutputLayout::Number(number) => format!("WriteNumbers<IS_SIZING, {width}, {number}>"),
                OutputLayout::Bytes { width: inner } | OutputLayout::List { width: inner, .. } => {
                    format!("WriteStrings<IS_SIZING, {width}, {inner}>")
                }
            },
        };
        format!(
            "#define IS_PUSHED\ntemplate <bool IS_SIZING>\nusing Writer = {writer};\n\
             using Output = void;\ntemplate <class Out>\n\
             __device__ void function(bool& cuarrow_valid, Out& out, {parameters}) {{ {NULL_ROW} {body} }}"
        )
    }

    /// Allocates and builds the result. `run` launches the kernel, which writes every buffer whose pointer is not
    /// null.
    pub(super) fn build(
        &self,
        rows: usize,
        has_null_inputs: bool,
        ctx: &ExecContext,
        out: &Resource,
        run: impl Fn(&Results) -> Result<()>,
    ) -> Result<DeviceArray> {
        let sizes = self.measure(rows, ctx, out, &run)?;
        let (count, offsets) = sizes.rows.map_or((rows, None), |(offsets, count)| (count, Some(offsets)));
        let (leaf, layout, has_null_items) = match &self.layout {
            OutputLayout::List { field, items, has_nulls, .. } => (field.data_type(), &**items, *has_nulls),
            layout => (&self.data_type, layout, false),
        };
        // The kernel sets the bits of list items one at a time, so their bitmaps must start as zero.
        let clear_bits = || BufferMut::zeroed(count.div_ceil(32) * 4, ctx, out);
        let mut item_validity = has_null_items.then(clear_bits).transpose()?;
        let mut item_offsets = None;
        // SAFETY: the kernel writes every value, and every word of a row's bitmap.
        let (mut validity, mut data) = unsafe {
            let data = match (layout, &sizes.items, leaf.primitive_width()) {
                (&OutputLayout::Bytes { width }, &Some((_, bytes)), _) => {
                    check_fits(bytes, width)?;
                    item_offsets = Some(BufferMut::zeroed((count + 1).saturating_mul(width), ctx, out)?);
                    uninit_values(bytes, 1, ctx, out)
                }
                (OutputLayout::Bytes { .. }, ..) => uninit_values(count, 1, ctx, out),
                (.., Some(width)) => uninit_values(count, width, ctx, out),
                _ if self.is_pushed() => clear_bits(),
                _ => uninit_bitmap(rows, ctx, out),
            };
            (
                (has_null_inputs || self.calls_null_row)
                    .then(|| uninit_bitmap(rows, ctx, out))
                    .transpose()?,
                data?,
            )
        };
        run(&Results {
            offsets: offsets.as_ref().into(),
            item_starts: sizes.items.as_ref().map(|(starts, _)| starts).into(),
            validity: validity.as_mut().into(),
            values: (&mut data).into(),
            item_validity: item_validity.as_mut().into(),
            item_offsets: item_offsets.as_mut().into(),
            ..Results::none(rows)
        })?;
        let [validity, item_validity, item_offsets] =
            [validity, item_validity, item_offsets].map(|buffer| buffer.map(BufferMut::freeze));
        let (data_type, data) = (self.data_type.clone(), data.freeze());
        if let OutputLayout::List { .. } = self.layout {
            let items = DeviceArray::try_new(
                leaf.clone(),
                count,
                item_validity,
                item_offsets.into_iter().chain([data]),
                [],
            )?;
            return DeviceArray::try_new(data_type, rows, validity, offsets, [items]);
        }
        DeviceArray::try_new(data_type, rows, validity, offsets.into_iter().chain([data]), [])
    }

    /// If the source pushes, runs it once to find the size of each row, and turns the sizes into offsets.
    fn measure(
        &self,
        rows: usize,
        ctx: &ExecContext,
        out: &Resource,
        run: &impl Fn(&Results) -> Result<()>,
    ) -> Result<Sizes> {
        let (width, has_strings) = match &self.layout {
            OutputLayout::Number(_) => return Ok(Sizes { rows: None, items: None }),
            OutputLayout::Bytes { width } => (*width, false),
            OutputLayout::List { width, items, .. } => {
                (*width, matches!(**items, OutputLayout::Bytes { .. }))
            }
        };
        // SAFETY: the kernel writes a length for every row.
        let allocate = || unsafe { uninit_values(rows, 8, ctx, ctx.temp()) };
        let (mut lengths, mut item_lengths) = (allocate()?, has_strings.then(allocate).transpose()?);
        run(&Results {
            lengths: (&mut lengths).into(),
            item_lengths: item_lengths.as_mut().into(),
            ..Results::none(rows)
        })?;
        let add_up = |lengths: BufferMut, width, out| {
            let lengths = DeviceArray::try_new(DataType::Int64, rows, None, [lengths.freeze()], [])?;
            let (offsets, total) = if width == 4 {
                offsets::<i32>(&lengths, ctx, out)
            } else {
                offsets::<i64>(&lengths, ctx, out)
            }?;
            Result::Ok((offsets.buffers()[0].clone(), total))
        };
        let items = item_lengths.map(|lengths| add_up(lengths, 8, ctx.temp())).transpose()?;
        Ok(Sizes { rows: Some(add_up(lengths, width, out)?), items })
    }
}

/// Offsets, each with their total. `rows` is for the bytes or items of each row, and `items` for the bytes of those
/// items.
struct Sizes {
    rows: Option<(Buffer, usize)>,
    items: Option<(Buffer, usize)>,
}

/// Whether the source, without its comments, ends in `;` or in the `}` of a block. An expression can end in `i64{x}`.
fn ends_as_statements(source: &str) -> bool {
    let (mut rest, mut last, mut is_in_string) = (source, [' '; 2], false);
    while let Some(character) = rest.chars().next() {
        let after = |end: &str| rest[2..].split_once(end).map_or("", |(_, after)| after);
        rest = match character {
            '/' if !is_in_string && rest.starts_with("//") => after("\n"),
            '/' if !is_in_string && rest.starts_with("/*") => after("*/"),
            '\\' if rest.starts_with(r#"\""#) || rest.starts_with(r"\\") => &rest[2..],
            '\'' if !is_in_string && rest.starts_with(r#"'"'"#) => &rest[2..],
            _ => {
                is_in_string ^= character == '"';
                if !character.is_whitespace() {
                    last = [last[1], character];
                }
                &rest[character.len_utf8()..]
            }
        };
    }
    matches!(last, [_, ';'] | [';' | '{' | '}', '}'])
}
