//! Making a column of another library's tensor.

use std::sync::Arc;
use std::{ptr, slice};

use cuarrow::arrow::datatypes::{DataType, Field, Schema};
use cuarrow::column::DeviceRecordBatch;
use cuarrow::column::HoldsBuffers;
use cuarrow::column::parts::dense_array;
use cuarrow::compute::{col, evaluate, lit};
use cuarrow::memory::cuda::check_address;
use cuarrow::memory::foreign::legacy_stream;
use cuarrow::memory::{self as core, Buffer, MemoryKind};
use cuarrow::{Error, ErrorKind, Result};
use dlpark::ffi::DLDeviceType;
use pyo3::prelude::*;

use super::dlpack;
use super::shape::{contiguous, count, field_for};
use super::{ELEMENTS, Element};
use crate::array::Array;
use crate::device::{ExecContext, stream_at};
use crate::error::{Raises, invalid, unsupported};
use crate::owner::Owner;
use crate::place::output;
use crate::resources::Resource;
use crate::types::unnamed;
use crate::waiting::{detached, wait_for_stream};

struct Foreign {
    address: usize,
    kind: MemoryKind,
    element: &'static Element,
    sizes: Vec<usize>,
    /// In bytes. None if it is contiguous.
    strides: Option<Vec<i64>>,
    owner: Owner,
}

impl Foreign {
    /// The number of elements.
    fn check(&self) -> Result<usize> {
        let len = count(&self.sizes)
            .filter(|len| len.checked_mul(self.element.size).is_some_and(|size| size <= isize::MAX as usize));
        let len = len
            .filter(|&len| len == 0 || self.address != 0)
            .ok_or_else(|| invalid("its shape is too large, or its address null"))?;
        if self.sizes.is_empty() {
            return Err(unsupported("a tensor needs a dimension to be a column"));
        }
        let is_dense = |strides: &Vec<i64>| {
            let mut axes = self.sizes.iter().zip(contiguous(&self.sizes)).zip(strides);
            strides.len() == self.sizes.len()
                && axes.all(|((&size, dense), &stride)| {
                    size == 1 || stride == (dense * self.element.size) as i64
                })
        };
        match len == 0 || self.strides.as_ref().is_none_or(is_dense) {
            true => Ok(len),
            false => {
                Err(unsupported("the tensor is not contiguous: use .contiguous() or ascontiguousarray()"))
            }
        }
    }

    /// Copies the tensor. Without `copy`, one that is on the context's device stays where it is, unless `out` is elsewhere.
    /// With `None`, it stays even then.
    ///
    /// # Safety
    ///
    /// It is as described, and is ready in order on the context's stream. It does not change during this call or, without
    /// `copy`, while its owner is kept.
    unsafe fn into_array(
        self,
        copy: Option<bool>,
        ctx: &core::ExecContext,
        out: Option<&Resource>,
    ) -> Result<Array> {
        let (len, device) = (self.check()?, ctx.device());
        let Self { address, kind, element, sizes, owner, .. } = self;
        let (size, is_mask, target) = (len * element.size, element.kind == 'b', output(ctx, out)?);
        let moves_to_out = copy.is_some() && out.is_some();
        let copy = copy == Some(true) || !address.is_multiple_of(element.size);
        let upload = || {
            wait_for_stream(ctx.stream())?;
            // SAFETY: the caller's promise. It is CPU memory, and its owner is still held.
            let bytes = unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address), size) };
            Buffer::from_host(bytes, ctx, if is_mask { ctx.temp() } else { &target })
        };
        let mut values = match kind {
            _ if len == 0 => Buffer::empty(device),
            MemoryKind::Host if copy || device.cuda_ordinal().is_some() => upload()?,
            // SAFETY: the caller's promise.
            _ => unsafe {
                Buffer::from_foreign(device, kind, address, size, Some(ctx.stream().record()?), owner)
            },
        };
        let is_read_in_place = values.address() == address;
        if is_mask {
            let schema = Arc::new(Schema::new(vec![Field::new("byte", DataType::UInt8, false)]));
            let bytes =
                DeviceRecordBatch::try_new(schema, vec![dense_array(&DataType::UInt8, len, values)?])?;
            values = evaluate(&col("byte").not_eq(lit(0_u8)), &bytes, ctx, &target)?.buffers()[0].clone();
        } else if copy && is_read_in_place {
            values = values.copy(ctx, &target)?;
        }
        let field = field_for(&unnamed(&element.data_type), &sizes[1..])?;
        let array = dense_array(field.data_type(), sizes[0], values)?;
        let (array, mut is_shared) =
            (if moves_to_out { array.ensure_on(ctx, &target)? } else { array }, false);
        array.for_each_buffer(&mut |buffer| is_shared |= buffer.address() == address);
        // A tensor that has been copied is its owner's to write again, on a stream that does not follow ours.
        if is_read_in_place && !is_shared {
            wait_for_stream(ctx.stream())?;
        }
        Ok(Array::new(array, &field))
    }
}

/// The capsule was asked for on the context's stream.
#[pyfunction]
pub fn import_dlpack(
    capsule: &Bound<'_, PyAny>,
    copy: Option<bool>,
    ctx: &ExecContext,
    out: Option<&Resource>,
) -> Raises<Array> {
    let ((tensor, owner), device) = (dlpack::take(capsule)?, ctx.0.device());
    let ordinal = tensor.device.device_id;
    let kind = match tensor.device.device_type {
        DLDeviceType::CPU | DLDeviceType::CUDAHOST => MemoryKind::Host,
        DLDeviceType::CUDA | DLDeviceType::CUDAMANAGED
            if device.cuda_ordinal() != usize::try_from(ordinal).ok().or(Some(usize::MAX)) =>
        {
            let message = format!("the tensor is on cuda:{ordinal}, but the context is on {device}");
            return Err(Error::new(ErrorKind::DeviceMismatch, message).into());
        }
        DLDeviceType::CUDA => MemoryKind::Device,
        DLDeviceType::CUDAMANAGED => MemoryKind::Managed,
        DLDeviceType(other) => {
            return Err(unsupported(format!("its device type, {other}, is neither CPU nor CUDA")).into());
        }
    };
    let element = ELEMENTS.iter().find(|element| dlpack::data_type(element) == tensor.dtype);
    let element = element.ok_or_else(|| {
        unsupported("Arrow has integers, floats and booleans, but not bfloat16, float8 or complex numbers")
    })?;
    let list = |numbers: *mut i64| {
        let ndim = usize::try_from(tensor.ndim).ok().filter(|&ndim| ndim > 0 && !numbers.is_null())?;
        // SAFETY: the tensor is live, and each of its lists has a number for each dimension.
        Some(unsafe { slice::from_raw_parts(numbers, ndim) }.iter().copied())
    };
    let foreign = Foreign {
        address: tensor.data.expose_provenance().wrapping_add(tensor.byte_offset as usize),
        kind,
        element,
        sizes: list(tensor.shape).into_iter().flatten().map(|size| size as usize).collect(),
        strides: list(tensor.strides)
            .map(|strides| strides.map(|stride| stride.saturating_mul(element.size as i64)).collect()),
        owner: Owner::new(owner),
    };
    // SAFETY: its producer described it, and has made that stream wait for it. Whoever turns off `copy` leaves it alone.
    detached(capsule.py(), || unsafe { foreign.into_array(copy, &ctx.0, out) })
}

/// `__cuda_array_interface__`, with every key present.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Interface {
    data: (usize, bool),
    typestr: String,
    shape: Vec<usize>,
    strides: Option<Vec<i64>>,
    stream: Option<usize>,
}

#[pyfunction]
pub fn import_interface(
    py: Python<'_>,
    interface: Interface,
    owner: Py<PyAny>,
    copy: Option<bool>,
    ctx: &ExecContext,
    out: Option<&Resource>,
) -> Raises<Array> {
    let Interface { data: (address, _), typestr, shape, strides, stream } = interface;
    let name = typestr.strip_prefix(['<', '|', '=']);
    let element = ELEMENTS.iter().find(|element| name == Some(&format!("{}{}", element.kind, element.size)));
    let element =
        element.ok_or_else(|| unsupported(format!("a column cannot be made of the type {typestr:?}")))?;
    let foreign = Foreign {
        address,
        kind: MemoryKind::Device,
        element,
        sizes: shape,
        strides,
        owner: Owner::new(owner),
    };
    detached(py, || {
        let device = ctx.0.device();
        if foreign.check()? > 0 {
            check_address(device, address)?;
        }
        let producer = match stream {
            Some(raw @ 3..) => {
                // SAFETY: the interface keeps its stream valid for as long as the object, which is held for this call. The
                // stream is not used afterwards: it is either closed here, or under capture and then has given no event.
                unsafe { stream_at(device, raw, ()) }?
            }
            // Producers from before version 3 name no stream, and mean a default one.
            _ => legacy_stream(device)?,
        };
        ctx.0.stream().wait(&producer.record()?)?;
        drop(producer);
        // SAFETY: its producer described it, and the stream has waited for it. Whoever turns off `copy` leaves it alone.
        unsafe { foreign.into_array(copy, &ctx.0, out) }
    })
}
