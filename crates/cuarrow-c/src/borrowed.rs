//! Using arrays that the caller still owns, and may release as soon as the call returns.
//!
//! An array that this library exported has reference-counted buffers, so a result or a running kernel can keep them. A
//! *foreign* array, from any other library, has only a `release` callback. No result may share its memory, and the call
//! must finish reading it before it returns.

use std::ffi::c_void;
use std::sync::Arc;
use std::{mem, ptr};

use cuarrow::Result;
use cuarrow::arrow::datatypes::{DataType, Field};
use cuarrow::column::ffi::ArrowDeviceArray;
use cuarrow::column::parts::{Keep, Relocation};
use cuarrow::prelude::*;

use crate::arguments::{invalid, required};
use crate::contexts::CuarrowContext;
use crate::export::export_result;

/// The borrowed inputs of one call. If any is foreign, dropping this waits for the context's stream.
pub struct Inputs<'a> {
    ctx: &'a CuarrowContext,
    any_is_foreign: bool,
}

impl<'a> Inputs<'a> {
    pub fn new(ctx: Option<&'a CuarrowContext>) -> Result<Self> {
        Ok(Self { ctx: required(ctx, "ctx")?, any_is_foreign: false })
    }

    pub fn ctx(&self) -> &'a ExecContext {
        &self.ctx.inner
    }

    /// Imports the argument `name`, and leaves it with the caller.
    ///
    /// # Safety
    ///
    /// The array has the field's type, and is neither changed nor released before `self` is dropped. After that, nothing
    /// reads the returned array, or shares its buffers, other than through [`run`](Self::run).
    pub unsafe fn borrow(
        &mut self,
        field: &Field,
        array: Option<&ArrowDeviceArray>,
        name: &str,
    ) -> Result<DeviceArray> {
        // Importing an array takes ownership of it, but not of its children. So this imports a struct of no rows whose
        // child is the caller's array. Foreign buffers keep that struct alive, which the token's count then shows.
        let (array, token) = (required(array, name)?, Arc::new(()));
        let (no_validity, child) = (ptr::null(), ptr::from_ref(array).cast::<RawArray>());
        // SAFETY: the two structs have one layout, and the copy owns nothing.
        let mut parent = unsafe { child.read() };
        if parent.release.is_none() {
            return Err(invalid(format!("`{name}` has been released")));
        }
        (parent.length, parent.null_count, parent.offset) = (0, 0, 0);
        (parent.n_buffers, parent.buffers) = (1, &raw const no_validity);
        (parent.n_children, parent.children, parent.dictionary) = (1, &raw const child, ptr::null());
        parent.release = Some(drop_token);
        parent.private_data = Arc::into_raw(token.clone());
        let data_type = DataType::Struct([Arc::new(field.clone().with_name(name))].into());
        // SAFETY: the parent is a valid array of this type while the import runs, and afterwards only its `release` is used.
        // The caller vouches for the child.
        let imported = unsafe {
            mem::transmute::<RawArray, ArrowDeviceArray>(parent).into_array(&data_type, self.ctx())
        };
        // The token alone would miss a foreign array whose buffers were all copied to align them. Those copies are not on
        // `out`. The root alone would miss foreign children or buffers that the caller has put in one of this library's arrays.
        self.any_is_foreign |= !array.is_own_export() || Arc::strong_count(&token) > 1;
        Ok(imported?.children()[0].clone())
    }

    /// Runs an operation whose results may share its inputs' buffers, and exports them. It is given the resource to use.
    pub fn run(
        &self,
        out: &Resource,
        operation: impl FnOnce(&Resource) -> Result<Vec<DeviceArray>>,
    ) -> Result<Vec<ArrowDeviceArray>> {
        let results = if self.any_is_foreign {
            // Copying only the shared buffers would rewrite others, such as views, and so leave temporaries on `out`.
            let (results, mut to_out) =
                (operation(self.ctx().temp())?, Relocation::new(Keep::OnOut, self.ctx(), out));
            results.iter().map(|result| to_out.array(result)).collect::<Result<_>>()?
        } else {
            operation(out)?
        };
        results.iter().map(|result| export_result(result, self.ctx, out)).collect()
    }

    /// As [`run`](Self::run), for an operation with one result.
    pub fn run_one(
        &self,
        out: &Resource,
        operation: impl FnOnce(&Resource) -> Result<DeviceArray>,
    ) -> Result<ArrowDeviceArray> {
        Ok(self.run(out, |out| Ok(vec![operation(out)?]))?.swap_remove(0))
    }
}

impl Drop for Inputs<'_> {
    fn drop(&mut self) {
        if self.any_is_foreign {
            // If the device has failed, it reads nothing more, and the next call reports the failure.
            _ = self.ctx().synchronize();
        }
    }
}

/// C's `ArrowDeviceArray`, with fields that can be set, and with no destructor.
#[repr(C)]
struct RawArray {
    length: i64,
    null_count: i64,
    offset: i64,
    n_buffers: i64,
    n_children: i64,
    buffers: *const *const c_void,
    children: *const *const RawArray,
    dictionary: *const RawArray,
    release: Option<unsafe extern "C" fn(*mut RawArray)>,
    private_data: *const (),
    device_id: i64,
    device_type: i32,
    sync_event: *const c_void,
    reserved: [i64; 3],
}

unsafe extern "C" fn drop_token(parent: *mut RawArray) {
    // SAFETY: this is called once, with the parent that `borrow` made, whose private data is from `Arc::into_raw`.
    unsafe {
        (*parent).release = None;
        drop(Arc::from_raw((*parent).private_data));
    }
}
