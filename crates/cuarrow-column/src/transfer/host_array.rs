//! Making arrow-rs's arrays from downloaded bytes, which cannot be trusted.

use arrow_buffer::{ArrowNativeType, BooleanBuffer, Buffer};
use arrow_data::ArrayData;
use arrow_schema::{ArrowError, DataType};
use cuarrow_memory::Result;

use super::rebase;
use super::views::Views;
use crate::error::invalid_data;
use crate::layout::Layout;

/// Validates and makes one level of an array. Its children are valid already.
///
/// The function accepts what Arrow C++ accepts, which is more than arrow-rs does: nulls in a child that is not
/// nullable, and any bytes under the nulls of text.
///
/// # Safety
///
/// If `passed_quick_check` is true, [`passes_quick_check`](super::quick_check::passes_quick_check) returned true for
/// these buffers and children.
#[allow(unsafe_code)]
pub(super) unsafe fn validated(
    data_type: &DataType,
    len: usize,
    validity: Option<Buffer>,
    mut buffers: Vec<Buffer>,
    children: Vec<ArrayData>,
    passed_quick_check: bool,
) -> Result<ArrayData> {
    // These checks come before arrow-rs's, because their errors name the row. They also zero the views of nulls, which
    // may be all that is wrong.
    match Layout::of(data_type)? {
        _ if passed_quick_check => {}
        Layout::Bytes(width) => {
            rebase::check_offsets(&buffers[0], width, buffers[1].len(), "byte data buffer")?
        }
        Layout::List(width) => rebase::check_offsets(&buffers[0], width, children[0].len(), "row child")?,
        Layout::Views => {
            let validity = validity.clone().map(|bits| BooleanBuffer::new(bits, 0, len));
            let views = Views { bytes: buffers[0].clone(), validity };
            views.used_bytes(&buffers[1..].iter().map(Buffer::len).collect::<Vec<_>>(), false)?;
            buffers[0] = views.rewritten(None);
        }
        _ => {}
    }
    // The last byte of booleans may hold the values of other rows, which must not reach a file.
    if data_type == &DataType::Boolean && buffers[0].get(len / 8).is_some_and(|last| last >> (len % 8) != 0) {
        let mut bits = buffers[0].to_vec();
        bits[len / 8] &= (1 << (len % 8)) - 1;
        buffers[0] = bits.into();
    }
    let builder = ArrayData::builder(data_type.clone()).len(len).null_bit_buffer(validity);
    let builder = builder.buffers(buffers).child_data(children).align_buffers(true);
    // SAFETY: the data is validated below, before it is used as an array. Only nullability is not checked, and no read
    // depends on that.
    let data = unsafe { builder.skip_validation(true) }.build();
    let checked = data.and_then(|data| {
        data.validate()?;
        match (if passed_quick_check { Ok(()) } else { data.validate_values() }, data_type) {
            (Err(_), DataType::Utf8) if data.null_count() > 0 => without_text_under_nulls::<i32>(data),
            (Err(_), DataType::LargeUtf8) if data.null_count() > 0 => without_text_under_nulls::<i64>(data),
            (outcome, _) => outcome.map(|()| data),
        }
    });
    checked.map_err(|cause| invalid_data("the contents are malformed").with_source(cause))
}

/// A copy of a text array in which the bytes under each null are zeros, and so are valid UTF-8.
fn without_text_under_nulls<O: ArrowNativeType>(data: ArrayData) -> Result<ArrayData, ArrowError> {
    // An imported array's data buffer may extend far beyond its own rows, so only the used bytes are copied.
    let (offsets, used) = rebase::offsets(data.buffers()[0].clone(), &(0..data.len()).into(), size_of::<O>());
    let (ends, mut text) = (offsets.typed_data::<O>(), used.bytes_of(&data.buffers()[1]).to_vec());
    for row in (0..data.len()).filter(|&row| data.is_null(row)) {
        text[ends[row].as_usize()..ends[row + 1].as_usize()].fill(0);
    }
    data.into_builder().buffers(vec![offsets, text.into()]).build()
}
