//! Asking a table server, by a table's name or by its ticket.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;

use cuarrow::Result;
use cuarrow::arrow::ffi::FFI_ArrowSchema;
use cuarrow::column::ffi::{ArrowDeviceArray, ArrowDeviceArrayStream};
use cuarrow::ipc::{TableInfo, TableRead};
use cuarrow::memory::Defaults;
use cuarrow::prelude::*;

use crate::arguments::{
    self, batch_schema, c_string, check_reserved, import_batches, invalid, move_all_in, optional_names,
    optional_text, receiver_options, required, text, timeout, write_result,
};
use crate::contexts::CuarrowContext;
use crate::export::export_receiver;
use crate::resources::CuarrowResource;
use crate::status::{CuarrowStatus, catch_errors, free};

/// A read maps the server's memory, unless this process cannot see the server's GPU: then it gets copies.
pub const CUARROW_COPY_IF_NEEDED: c_int = 0;
/// A read gets copies, which hold none of the server's memory.
pub const CUARROW_COPY_ALWAYS: c_int = 1;
/// A read maps the server's memory, or fails with `CUARROW_DEVICE_MISMATCH`.
pub const CUARROW_COPY_NEVER: c_int = 2;

/// A client of a table server.
pub struct CuarrowClient(Client);

/// A server's tables at one moment, in order of their names.
pub struct CuarrowTableList {
    tables: Vec<CuarrowTableInfo>,
    /// What `tables` point to. Each ends in a zero byte.
    _strings: Vec<String>,
}

/// One table of a `CuarrowTableList`, which owns the strings. For the table's schema, call `get_schema` on a read of it.
#[repr(C)]
pub struct CuarrowTableInfo {
    /// Its name, followed by a zero byte.
    pub name: *const c_char,
    /// The bytes in the name. If another language has put a zero byte in the name, read the table by its ticket.
    pub name_size: usize,
    /// The ticket that opens it, until it is replaced or removed.
    pub ticket: *const c_char,
    /// Its number of rows.
    pub rows: usize,
    /// Its number of columns.
    pub columns: usize,
    /// Its number of batches, which shards divide among them.
    pub batches: usize,
    /// The size of its buffers.
    pub bytes: usize,
}

/// What to read of a table, and how. All zeros reads the whole table.
#[repr(C)]
pub struct CuarrowReadOptions {
    /// The names of the columns to read, in order, followed by a null pointer. If this is null, every column is read.
    pub columns: *const *const c_char,
    /// Which shard to read, counting from 0. It has batches `shard`, `shard + shards` and so on, of those that have the rows.
    pub shard: usize,
    /// How many shards there are. If both this and `shard` are 0, every batch is read.
    pub shards: usize,
    /// The first row to read.
    pub start_row: usize,
    /// The row after the last one to read, if `has_stop_row` is not zero. It may be past the table's end.
    pub stop_row: usize,
    /// If this is zero, `stop_row` must be 0, and the read goes on to the table's end.
    pub has_stop_row: c_int,
    /// `CUARROW_COPY_IF_NEEDED`, `CUARROW_COPY_ALWAYS` or `CUARROW_COPY_NEVER`.
    pub copy: c_int,
    /// These must be zeros.
    pub reserved: [usize; 4],
}

/// Makes a client of the server at the socket `path`. It connects at its first request, which fails if the server is not up,
/// unless `wait_for_server` is not zero. The timeout limits each wait for the server. `label`, which may be null, names the
/// client in the server's status.
///
/// You own the result: free it with `cuarrow_client_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_client_new(
    path: *const c_char,
    label: *const c_char,
    timeout_ms: i64,
    wait_for_server: c_int,
    result: Option<&mut MaybeUninit<Box<CuarrowClient>>>,
) -> CuarrowStatus {
    catch_errors(|| {
        // SAFETY: the caller passes strings.
        let (path, label) = unsafe { (arguments::path(path, "path")?, optional_text(label, "label")?) };
        let mut options = receiver_options(label.unwrap_or_default(), timeout_ms);
        if wait_for_server != 0 {
            options = options.wait_for_listener();
        }
        write_result(result, || Ok(Box::new(CuarrowClient(Client::with_options(path, options)))))
    })
}

/// Lists the server's tables, which needs no GPU. You own the result: free it with `cuarrow_table_list_free`.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_client_list(
    client: Option<&CuarrowClient>,
    result: Option<&mut MaybeUninit<Box<CuarrowTableList>>>,
) -> CuarrowStatus {
    catch_errors(|| {
        write_result(result, || {
            let mut strings = Vec::new();
            let describe = |TableInfo { name, ticket, rows, columns, batches, bytes, .. }| {
                let name_size = name.len();
                let [name, ticket] = [name, ticket.to_string()].map(|text| {
                    strings.push(text + "\0");
                    strings[strings.len() - 1].as_ptr().cast()
                });
                CuarrowTableInfo { name, name_size, ticket, rows, columns, batches, bytes }
            };
            let tables = required(client, "client")?.0.list()?.into_iter().map(describe).collect();
            Ok(Box::new(CuarrowTableList { tables, _strings: strings }))
        })
    })
}

/// Returns the number of tables in a list.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_table_list_count(list: Option<&CuarrowTableList>) -> usize {
    list.map_or(0, |list| list.tables.len())
}

/// Returns the table at `index`, or null if the list is shorter. The list owns the result.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_table_list_get(
    list: Option<&CuarrowTableList>,
    index: usize,
) -> Option<&CuarrowTableInfo> {
    list?.tables.get(index)
}

/// Frees a list, with its entries and their strings.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_table_list_free(list: Option<Box<CuarrowTableList>>) {
    free(list);
}

/// Reads the table that has this name now. The call copies `options`, which may be null. The client's timeout also limits
/// each `get_next`.
///
/// Copies, if there are any, go to `out`, or to the device's default pool if `out` is null. `ctx` may be null too: the batches
/// are then ready for any stream.
///
/// You own the stream, and each schema and batch that it gives: call their `release`, in any order. A batch that is not a
/// copy lies in the server's memory, which you must not write.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_client_read(
    client: Option<&CuarrowClient>,
    name: *const c_char,
    options: Option<&CuarrowReadOptions>,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<ArrowDeviceArrayStream>>,
) -> CuarrowStatus {
    catch_errors(|| {
        // SAFETY: the caller passes a string, and options as the header describes them.
        let read = unsafe { with_options(required(client, "client")?.0.read(text(name, "name")?), options) }?;
        write_result(result, || open(read, ctx, out))
    })
}

/// Reads a ticket's table from the client's server, as `cuarrow_client_read` does. If the table has been replaced or
/// removed, the call fails with `CUARROW_NOT_FOUND`. So workers that share a ticket always read the same version.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_client_read_ticket(
    client: Option<&CuarrowClient>,
    ticket: *const c_char,
    options: Option<&CuarrowReadOptions>,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<ArrowDeviceArrayStream>>,
) -> CuarrowStatus {
    catch_errors(|| {
        // SAFETY: the caller passes a string, and options as the header describes them.
        let read = unsafe {
            with_options(
                required(client, "client")?.0.read_ticket(&text(ticket, "ticket")?.parse()?),
                options,
            )
        }?;
        write_result(result, || open(read, ctx, out))
    })
}

/// Puts a table on a server that allows changes, in place of any that has this name. The server copies the table on its
/// device, so this process may then exit. Batches that are not on a pool are first copied to `out`.
///
/// The call moves the `count` batches. The result is the table's ticket, which you own: free it with `cuarrow_string_free`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_client_put(
    client: Option<&CuarrowClient>,
    name: *const c_char,
    schema: Option<&FFI_ArrowSchema>,
    batches: *mut ArrowDeviceArray,
    count: usize,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
    result: Option<&mut MaybeUninit<*mut c_char>>,
) -> CuarrowStatus {
    catch_errors(|| {
        // SAFETY: the caller passes `count` batches, and a string.
        let (batches, name) = unsafe { (move_all_in(batches, count, "batches")?, text(name, "name")?) };
        let (client, schema) = (&required(client, "client")?.0, batch_schema(schema)?);
        let (ctx, out) = (&required(ctx, "ctx")?.inner, required(out, "out")?);
        // SAFETY: the batches have this schema.
        let batches = unsafe { import_batches(batches, &schema, ctx) }?;
        write_result(result, || {
            Ok(c_string(&client.put(name, schema, batches, ctx, out)?.to_string()).into_raw())
        })
    })
}

/// Removes a table from a server that allows changes. The batches that readers have received stay valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_client_remove(
    client: Option<&CuarrowClient>,
    name: *const c_char,
) -> CuarrowStatus {
    // SAFETY: the caller passes a string.
    catch_errors(|| required(client, "client")?.0.remove(unsafe { text(name, "name") }?))
}

/// Frees a client. Its streams and their batches stay valid.
#[unsafe(no_mangle)]
pub extern "C" fn cuarrow_client_free(client: Option<Box<CuarrowClient>>) {
    free(client);
}

/// Reads a ticket's table with no client, from the socket that the ticket names. `columns`, `shard` and `shards` are as in
/// `CuarrowReadOptions`, except that `shards` cannot be 0: for every batch, pass 0 and 1. `label` and `ctx` may be null.
///
/// You own the stream and its batches, as with `cuarrow_client_read`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuarrow_ticket_open(
    ticket: *const c_char,
    columns: *const *const c_char,
    shard: usize,
    shards: usize,
    label: *const c_char,
    timeout_ms: i64,
    ctx: Option<&CuarrowContext>,
    result: Option<&mut MaybeUninit<ArrowDeviceArrayStream>>,
) -> CuarrowStatus {
    catch_errors(|| {
        // SAFETY: the caller passes strings, and a list of them.
        let (ticket, label, columns) = unsafe {
            (text(ticket, "ticket")?, optional_text(label, "label")?, optional_names(columns, "columns")?)
        };
        let mut read = ticket.parse::<Ticket>()?.read().shard(shard, shards).label(label.unwrap_or_default());
        if let Some(columns) = columns {
            read = read.columns(columns);
        }
        if let Some(limit) = timeout(timeout_ms) {
            read = read.timeout(limit);
        }
        write_result(result, || open(read, ctx, None))
    })
}

/// # Safety
///
/// `options.columns` is null, or points to strings followed by a null pointer.
unsafe fn with_options(mut read: TableRead, options: Option<&CuarrowReadOptions>) -> Result<TableRead> {
    let Some(options) = options else { return Ok(read) };
    check_reserved(&options.reserved)?;
    // SAFETY: the caller's promise.
    if let Some(columns) = unsafe { optional_names(options.columns, "columns") }? {
        read = read.columns(columns);
    }
    if (options.shard, options.shards) != (0, 0) {
        read = read.shard(options.shard, options.shards);
    }
    read = match (options.start_row, options.stop_row, options.has_stop_row != 0) {
        (start, stop, true) => read.rows(start..stop),
        (0, 0, false) => read,
        (start, 0, false) => read.rows(start..usize::MAX),
        (_, stop, false) => return Err(invalid(format!("`stop_row` is {stop}, but `has_stop_row` is zero"))),
    };
    match options.copy {
        CUARROW_COPY_IF_NEEDED => Ok(read),
        CUARROW_COPY_ALWAYS => Ok(read.copy(true)),
        CUARROW_COPY_NEVER => Ok(read.copy(false)),
        other => Err(invalid(format!("`copy` is {other}, which is none of the CUARROW_COPY_ constants"))),
    }
}

fn open(
    read: TableRead,
    ctx: Option<&CuarrowContext>,
    out: Option<&CuarrowResource>,
) -> Result<ArrowDeviceArrayStream> {
    let read = match (ctx, out) {
        (Some(ctx), Some(out)) => read.copies_on(&ctx.inner, out),
        (Some(ctx), None) => read.copies_on(&ctx.inner, &Defaults::resource_of(ctx.inner.device())?),
        (None, Some(out)) => read.copies_on(&ExecContext::for_thread(out.device())?, out),
        (None, None) => read,
    };
    export_receiver(read.open()?, ctx)
}
