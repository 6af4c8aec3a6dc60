//! DLPack's tensors, and the capsules that carry them.

use std::ffi::CStr;
use std::ptr;

use cuarrow::memory::Device;
use dlpark::ffi::{
    DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned, DLTensor,
};
use dlpark::metadata::Dynamic;
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::Element;
use super::shape::Shape;
use crate::error::{Raises, invalid, unsupported};

/// A device as `__dlpack_device__` names it: its type and its ordinal.
pub type DeviceCode = (u32, i32);

pub fn device_code(device: &Device) -> DeviceCode {
    device.cuda_ordinal().map_or((DLDeviceType::CPU.0, 0), |ordinal| (DLDeviceType::CUDA.0, ordinal as i32))
}

pub fn data_type(element: &Element) -> DLDataType {
    DLDataType::scalar(DLDataTypeCode(element.code), 8 * element.size as u8)
}

/// Memory to be given out as a tensor.
pub struct Export<'a> {
    pub address: usize,
    pub device: &'a Device,
    pub shape: &'a Shape,
    /// Keeps the memory.
    pub owner: Box<dyn Send>,
}

impl Export<'_> {
    /// With `flags`, the capsule is for a consumer that knows version 1 of DLPack.
    pub fn into_capsule(self, py: Python<'_>, flags: Option<DlpackFlags>) -> PyResult<Bound<'_, PyAny>> {
        match flags {
            Some(flags) => self.into_managed::<DLManagedTensorVersioned>(flags)?.into_pyobject(py),
            None => self.into_managed::<DLManagedTensor>(DlpackFlags::empty())?.into_pyobject(py),
        }
    }

    fn into_managed<M: ManagedTensorBase>(self, flags: DlpackFlags) -> PyResult<Managed<M>> {
        let Self { address, device, shape, owner } = self;
        let (device_type, device_id) = device_code(device);
        let mut tensor = Dynamic::new(shape.sizes.as_slice(), shape.strides.as_slice())
            .initialize_as::<M>(Box::new(owner))
            .map_err(|cause| PyBufferError::new_err(cause.to_string()))?;
        tensor
            .set_data(ptr::with_exposed_provenance_mut(shape.exported_address(address)))
            .set_device(DLDevice { device_type: DLDeviceType(device_type), device_id })
            .set_dtype(data_type(shape.element));
        // SAFETY: the owner keeps memory of this shape on this device, and only a fresh copy is flagged as one.
        unsafe {
            tensor.set_flags_unchecked(flags);
            Ok(tensor.finish())
        }
    }
}

/// Takes over another library's tensor. The description is valid for as long as the owner that comes with it.
pub fn take(capsule: &Bound<'_, PyAny>) -> Raises<(DLTensor, Box<dyn Send + Sync>)> {
    // SAFETY: a capsule of each name holds that struct.
    let taken = unsafe {
        take_as::<DLManagedTensorVersioned>(capsule, c"dltensor_versioned", c"used_dltensor_versioned")
            .or_else(|| take_as::<DLManagedTensor>(capsule, c"dltensor", c"used_dltensor"))
    };
    taken.unwrap_or_else(|| Err(invalid("it gave no capsule of an unused tensor").into()))
}

/// `None` if the capsule does not have this name.
///
/// # Safety
///
/// A capsule of this name holds an `M`.
unsafe fn take_as<M: ManagedTensorBase + 'static>(
    capsule: &Bound<'_, PyAny>,
    name: &CStr,
    used_name: &'static CStr,
) -> Option<Raises<(DLTensor, Box<dyn Send + Sync>)>> {
    let pointer = capsule.cast::<PyCapsule>().ok()?.pointer_checked(Some(name)).ok()?;
    // SAFETY: the caller's promise. Renaming the capsule, to a static name, takes the tensor over.
    let managed = unsafe {
        pyo3::ffi::PyCapsule_SetName(capsule.as_ptr(), used_name.as_ptr());
        Managed::<M>::from_raw(pointer.as_ptr().cast())
    };
    Some(match managed {
        // SAFETY: the tensor is live, and its description is only copied.
        Ok(managed) => Ok((*unsafe { managed.tensor() }, Box::new(managed))),
        Err(cause) => Err(unsupported(cause.to_string()).into()),
    })
}
