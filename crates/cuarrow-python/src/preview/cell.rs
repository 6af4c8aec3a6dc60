//! One value as text.
//!
//! This follows the array's layout itself, because a download of even one row would bring its whole dictionary, and the whole
//! of a long string or list.

use cuarrow::Result;
use cuarrow::arrow::array::{ArrayData, make_array};
use cuarrow::arrow::datatypes::DataType;
use cuarrow::column::parts::Layout;
use cuarrow_cli::display::formatter;

use super::source::{Source, malformed};

/// The longest value that a string view holds in itself.
const INLINE_BYTES: usize = 12;
/// The most bytes that one character takes.
const BYTES_PER_CHARACTER: usize = 4;

pub struct Cell {
    text: String,
    /// Nothing more is read once the text has more characters than this.
    width: usize,
    quotes_strings: bool,
}

impl Cell {
    pub fn of(array: &impl Source, row: usize, width: usize, quotes_strings: bool) -> Result<String> {
        let mut cell = Self { text: String::new(), width, quotes_strings };
        cell.write(array, row).map(|()| cell.text)
    }

    fn write(&mut self, array: &impl Source, row: usize) -> Result<()> {
        if row >= array.len() {
            return Err(malformed());
        }
        let (data_type, at) = (array.data_type(), array.offset() + row);
        let layout = if array.is_null(row)? { Layout::Null } else { Layout::of(data_type)? };
        match layout {
            Layout::Null => self.text += "null",
            Layout::Bits => {
                self.text += if array.read(0, at / 8, 1)?[0] >> (at % 8) & 1 == 1 { "true" } else { "false" }
            }
            Layout::Fixed(element) if matches!(data_type, DataType::FixedSizeBinary(_)) => {
                self.write_string(array, 0, at * element.width, element.width)?
            }
            Layout::Fixed(element) => {
                self.text += &fixed_width_text(data_type, &array.read(0, at * element.width, element.width)?)
            }
            Layout::Bytes(width) => {
                let (start, len) = span(array, at, width)?;
                self.write_string(array, 1, start, len)?
            }
            Layout::Views => {
                // A view is a length, and then either the bytes, or a prefix, a buffer's number and an offset.
                let word = |index| integer(array, 0, 4 * at + index, 4);
                match word(0)? {
                    len @ ..=INLINE_BYTES => self.write_string(array, 0, 16 * at + 4, len)?,
                    len => self.write_string(array, 1 + word(2)?, word(3)?, len)?,
                }
            }
            Layout::List(width) => self.write_list(array, span(array, at, width)?)?,
            Layout::ListView(width) => {
                self.write_list(array, (integer(array, 0, at, width)?, integer(array, 1, at, width)?))?
            }
            Layout::StructOrFixedList(size) => match data_type {
                DataType::Struct(fields) => self.write_each(["{", "}"], fields.len(), |cell, index| {
                    cell.text.extend(fields[index].name().chars().take(cell.width).chain(": ".chars()));
                    cell.write(&array.child(index), at)
                })?,
                _ => self.write_list(array, (at * size, size))?,
            },
            Layout::SparseUnion => self.write(&union_member(array, at)?, at)?,
            Layout::DenseUnion => self.write(&union_member(array, at)?, integer(array, 1, at, 4)?)?,
            Layout::Dictionary(width) => self.write(&array.child(0), key(array, at, width)?)?,
            Layout::RunEnds(width) => self.write(&array.child(1), run_of(&array.child(0), width, at)?)?,
        }
        Ok(())
    }

    /// Writes the start of the text or binary value that has `len` bytes from `start` of a buffer.
    fn write_string(&mut self, array: &impl Source, buffer: usize, start: usize, len: usize) -> Result<()> {
        let bytes = array.read(buffer, start, len.min(BYTES_PER_CHARACTER * (self.width + 1)))?;
        self.text += &match array.data_type() {
            text if !text.is_string() => format!("b\"{}\"", bytes.escape_ascii()),
            _ if self.quotes_strings => {
                format!("\"{}\"", String::from_utf8_lossy(&bytes).replace('\\', "\\\\").replace('"', "\\\""))
            }
            _ => String::from_utf8_lossy(&bytes).into_owned(),
        };
        Ok(())
    }

    /// Writes the list or map that has `len` rows from `start` of the array's child.
    fn write_list(&mut self, array: &impl Source, (start, len): (usize, usize)) -> Result<()> {
        let items = array.child(0);
        if start.checked_add(len).is_none_or(|end| end > items.len()) {
            return Err(malformed());
        } else if !matches!(array.data_type(), DataType::Map(..)) {
            return self.write_each(["[", "]"], len, |cell, index| cell.write(&items, start + index));
        }
        self.write_each(["{", "}"], len, |cell, index| {
            let entry = items.offset() + start + index;
            cell.write(&items.child(0), entry)?;
            cell.text += ": ";
            cell.write(&items.child(1), entry)
        })
    }

    /// Writes the parts of a nested value between brackets, until the cell is full.
    fn write_each(
        &mut self,
        [open, close]: [&str; 2],
        count: usize,
        mut write_part: impl FnMut(&mut Self, usize) -> Result<()>,
    ) -> Result<()> {
        self.quotes_strings = true;
        self.text += open;
        for index in 0..count {
            if self.text.chars().count() > self.width {
                break;
            } else if index > 0 {
                self.text += ", ";
            }
            write_part(self, index)?;
        }
        self.text += close;
        Ok(())
    }
}

/// The text of the one value in `bytes`.
fn fixed_width_text(data_type: &DataType, bytes: &[u8]) -> String {
    let text = || {
        let value = ArrayData::builder(data_type.clone()).len(1).add_buffer(bytes.into()).align_buffers(true);
        let array = make_array(value.build()?);
        formatter(&array)?.value(0).try_to_string()
    };
    text().unwrap_or_else(|_| format!("b\"{}\"", bytes.escape_ascii()))
}

/// The dictionary key of the row at position `at`.
fn key(array: &impl Source, at: usize, width: usize) -> Result<usize> {
    let key = integer(array, 0, at, width)?;
    let is_signed = matches!(array.data_type(), DataType::Dictionary(keys, _) if keys.is_signed_integer());
    if is_signed && key >> (8 * width - 1) == 1 { Err(malformed()) } else { Ok(key) }
}

/// Element `index` of a buffer of integers, read as unsigned.
fn integer(array: &impl Source, buffer: usize, index: usize, width: usize) -> Result<usize> {
    let mut bytes = [0; 8];
    bytes[..width].copy_from_slice(&array.read(buffer, index * width, width)?);
    Ok(u64::from_le_bytes(bytes) as usize)
}

/// The start and the length that the offsets give to the row at position `at`.
fn span(array: &impl Source, at: usize, width: usize) -> Result<(usize, usize)> {
    let (start, end) = (integer(array, 0, at, width)?, integer(array, 0, at + 1, width)?);
    Ok((start, end.checked_sub(start).ok_or_else(malformed)?))
}

/// The child that has the value of a union's row.
fn union_member<S: Source>(array: &S, at: usize) -> Result<S> {
    let DataType::Union(fields, _) = array.data_type() else { return Err(malformed()) };
    let id = array.read(0, at, 1)?[0] as i8;
    Ok(array.child(fields.iter().position(|(member, _)| member == id).ok_or_else(malformed)?))
}

/// The first run that ends after position `at`, by binary search.
fn run_of(ends: &impl Source, width: usize, at: usize) -> Result<usize> {
    let (mut low, mut high) = (0, ends.len());
    while low < high {
        let middle = low.midpoint(high);
        if integer(ends, 0, ends.offset() + middle, width)? > at {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    Ok(low)
}
