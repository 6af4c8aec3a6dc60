//! The resource-contract check, for an operation written in C.

use std::ffi::{c_char, c_int, c_void};
use std::mem::{self, MaybeUninit};

use cuarrow::arrow::datatypes::DataType;
use cuarrow::arrow::ffi::FFI_ArrowSchema;
use cuarrow::column::ffi::ArrowDeviceArray;
use cuarrow::prelude::*;
use cuarrow::testing::{Caller, check_resource_contract_for};
use cuarrow::{Error, ErrorKind, Result};

use crate::arguments::{c_string, field, required, text, write_result};
use crate::contexts::{CuarrowContext, CuarrowDevice};
use crate::resources::{CuarrowResource, CuarrowUsage};
use crate::status::{CuarrowStatus, catch_errors, check_callback};

/// An operation for `cuarrow_check_resource_contract`. It borrows `ctx` and `out` for one call. If it succeeds, it writes its
/// arrays to `results`, and the check then owns them. If it fails, it releases what it has made, and returns the failed
/// call's status.
// `MaybeUninit` is invisible in C. It lets the function return a number that is not in the enum.
pub type CuarrowOperation = Option<
    unsafe extern "C" fn(
        state: *mut c_void,
        ctx: *const CuarrowContext,
        out: *const CuarrowResource,
        results: *mut ArrowDeviceArray,
    ) -> MaybeUninit<CuarrowStatus>,
>;

/// What `cuarrow_check_resource_contract` found.
#[repr(C)]
pub struct CuarrowContractReport {
    /// The number of the first rule that the operation broke, or 0 if it kept the contract.
    pub broken_rule: c_int,
    /// The report in words. You own it: free it with `cuarrow_string_free`.
    pub text: *mut c_char,
    /// How many allocations one call asked for, including the staging memory of copies.
    pub allocations: usize,
    /// What one call had taken from `out` when it returned.
    pub out: CuarrowUsage,
    /// What one call took from the context's temporary resource.
    pub temp: CuarrowUsage,
    /// Room for later figures.
    pub reserved: [usize; 4],
}

/// Checks that an operation keeps the resource contract:
///
/// 1. Every temporary has been freed when the operation returns.
/// 2. The result holds every allocation that was taken from `out`.
/// 3. Every buffer of the result lies on `out`, or existed before the call.
/// 4. The calling thread took no memory from any other resource.
/// 5. With each allocation failing in turn, the operation returns `CUARROW_OUT_OF_MEMORY` or succeeds, and leaks nothing.
///
/// The check calls `operation` with `state` on this thread: once, and then once more for each allocation that it made. Each
/// call gets a new context and a new `out` on `device`, and writes `result_count` arrays that have the type `schema`. The
/// report calls the operation `name`.
///
/// `CUARROW_OK` means that the check ran, and the verdict is in `result->broken_rule`. You own `result->text`. If the
/// operation fails although it has all the memory that it asks for, the check fails with the operation's status.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_check_resource_contract(
    device: Option<&CuarrowDevice>,
    name: *const c_char,
    operation: CuarrowOperation,
    state: *mut c_void,
    schema: Option<&FFI_ArrowSchema>,
    result_count: usize,
    result: Option<&mut MaybeUninit<CuarrowContractReport>>,
) -> CuarrowStatus {
    catch_errors(|| {
        let (device, field) = (required(device, "device")?, field(schema, "schema")?);
        // SAFETY: the caller passes a string.
        let location = unsafe { text(name, "name") }?.into();
        // A Rust backtrace would name this crate's lines, not the caller's.
        let caller = Caller { location, list_lines: Some(Vec::new) };
        let call = |ctx: &ExecContext, out: &Resource| {
            // SAFETY: the caller passes a function that takes this state, and writes such results.
            unsafe { call_once(operation, state, (field.data_type(), result_count), ctx, out) }
        };
        write_result(result, || {
            let report = check_resource_contract_for(&caller, &device.0, call)?;
            Ok(CuarrowContractReport {
                broken_rule: report.violations.first().map_or(0, |violation| violation.rule.into()),
                text: c_string(&report.to_string()).into_raw(),
                allocations: report.allocations,
                out: report.out.into(),
                temp: report.temp.into(),
                reserved: [0; 4],
            })
        })
    })
}

/// Calls the operation, and takes ownership of its results.
///
/// # Safety
///
/// The operation takes this state. If it succeeds, it writes `count` arrays of this type.
unsafe fn call_once(
    operation: CuarrowOperation,
    state: *mut c_void,
    (data_type, count): (&DataType, usize),
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<DeviceArray>> {
    let (operation, mut results) = (required(operation, "operation")?, Vec::new());
    results.try_reserve_exact(count).map_err(|cause| {
        Error::new(ErrorKind::InvalidArgument, format!("cannot hold {count} results")).with_source(cause)
    })?;
    results.resize_with(count, ArrowDeviceArray::empty);
    let (c_ctx, c_out) = (CuarrowContext::on_own_stream(ctx), CuarrowResource::Other(out.clone()));
    // SAFETY: the caller's promise. A C enum is returned as an `int`.
    let outcome = check_callback(|| unsafe {
        let status = operation(state, &raw const c_ctx, &raw const c_out, results.as_mut_ptr());
        mem::transmute::<MaybeUninit<CuarrowStatus>, c_int>(status)
    });
    if let Err(error) = outcome {
        // No caller releases the results of a call that failed, so any that are there have leaked.
        results.into_iter().for_each(mem::forget);
        return Err(error.context("the operation failed"));
    }
    let import = |(index, array): (usize, ArrowDeviceArray)| {
        // SAFETY: the caller's promise.
        unsafe { array.into_array(data_type, ctx) }
            .map_err(|error| error.context(format!("results[{index}]")))
    };
    results.into_iter().enumerate().map(import).collect()
}
