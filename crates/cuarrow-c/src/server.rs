//! The table server.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;

use cuarrow::arrow::ffi::FFI_ArrowSchema;
use cuarrow::column::ffi::ArrowDeviceArray;
use cuarrow::prelude::*;

use crate::arguments::{
    self, batch_schema, c_string, check_reserved, import_batches, move_all_in, required, text, write_result,
};
use crate::contexts::CuarrowContext;
use crate::resources::CuarrowResource;
use crate::status::{CuarrowStatus, catch_errors, free};

/// A server that offers named tables to other processes, from threads of its own.
pub struct CuarrowServer {
    server: Server,
    ctx: ExecContext,
}

/// The options of a server. All zeros gives the defaults.
#[repr(C)]
pub struct CuarrowServerOptions {
    /// If this is not zero, the clients of the server's own user may put and remove tables. By default they can only read.
    pub allow_changes: c_int,
    /// These must be zeros.
    pub reserved: [usize; 8],
}

/// Starts a server at the socket `path`. Tables that are not on a pool will be copied to `out`. You own the result: free it
/// with `cuarrow_server_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_server_bind(
    path: *const c_char,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<Box<CuarrowServer>>>,
) -> CuarrowStatus {
    // SAFETY: the caller passes a string.
    unsafe { cuarrow_server_bind_with_options(path, None, ctx, out, result) }
}

/// Starts a server as `cuarrow_server_bind` does. The call copies `options`, which may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_server_bind_with_options(
    path: *const c_char,
    options: Option<&CuarrowServerOptions>,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<Box<CuarrowServer>>>,
) -> CuarrowStatus {
    catch_errors(|| {
        // SAFETY: the caller passes a string.
        let path = unsafe { arguments::path(path, "path") }?;
        let (ctx, out) = (required(ctx, "ctx")?.inner.clone(), required(out, "out")?);
        let mut builder = Server::builder();
        if let Some(options) = options {
            check_reserved(&options.reserved)?;
            if options.allow_changes != 0 {
                builder = builder.allow_changes();
            }
        }
        write_result(result, || Ok(Box::new(CuarrowServer { server: builder.bind(path, &ctx, out)?, ctx })))
    })
}

/// Offers a table, in place of any that has this name. The call moves the `count` batches.
///
/// The result is a ticket: a string with which another process opens this version of the table. You own it: free it with
/// `cuarrow_string_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_server_put(
    server: Option<&CuarrowServer>,
    name: *const c_char,
    schema: Option<&FFI_ArrowSchema>,
    batches: *mut ArrowDeviceArray,
    count: usize,
    result: Option<&mut MaybeUninit<*mut c_char>>,
) -> CuarrowStatus {
    catch_errors(|| {
        // SAFETY: the caller passes `count` batches, and a string.
        let (batches, name) = unsafe { (move_all_in(batches, count, "batches")?, text(name, "name")?) };
        let (CuarrowServer { server, ctx }, schema) = (required(server, "server")?, batch_schema(schema)?);
        // SAFETY: the batches have this schema.
        let batches = unsafe { import_batches(batches, &schema, ctx) }?;
        write_result(result, || Ok(c_string(&server.put(name, schema, batches)?.to_string()).into_raw()))
    })
}

/// Removes a table. Its memory is freed when its last reader has released its batches.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_server_remove(
    server: Option<&CuarrowServer>,
    name: *const c_char,
) -> CuarrowStatus {
    // SAFETY: the caller passes a string.
    catch_errors(|| required(server, "server")?.server.remove(unsafe { text(name, "name") }?))
}

/// Stops and frees a server, and aborts the reads under way. The batches that readers have received stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_server_free(server: Option<Box<CuarrowServer>>) {
    free(server);
}
