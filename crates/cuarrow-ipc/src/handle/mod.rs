//! Arrow IPC bytes behind a CUDA IPC handle. This is how Arrow C++, `pyarrow.cuda` and GPU databases exchange tables.
//!
//! A handle has no leases: the exporter must know by other means when its readers have finished. Between cuarrow's own
//! processes, a channel is safer and copies nothing.
//!
//! ```no_run
//! use cuarrow_column::{DeviceRecordBatch, IpcReader};
//! use cuarrow_ipc::handle::{self, Handle};
//! use cuarrow_memory::{Direct, ExecContext};
//!
//! # fn example(batch: &DeviceRecordBatch, ctx: &ExecContext) -> cuarrow_memory::Result<()> {
//! let export = handle::export(&batch.schema(), [batch], ctx, &Direct::new(ctx.device()))?;
//! let bytes = export.handle().to_bytes();
//!
//! // In another process.
//! // SAFETY: the exporter keeps `export` until this process has said that it is done.
//! let region = unsafe { Handle::from_bytes(&bytes)?.open(ctx.device()) }?;
//! for batch in IpcReader::builder().read_buffer(region, ctx, ctx.temp())? {
//!     println!("{}", batch?.num_rows());
//! }
//! # Ok(()) }
//! ```

mod encode;

use std::collections::HashMap;
use std::fmt;

use arrow_schema::SchemaRef;
use cuarrow_base::{Mutex, PerProcess};
use cuarrow_column::DeviceRecordBatch;
use cuarrow_memory::share::{RawHandle, check_handles, export_handle, open_handle};
use cuarrow_memory::{Buffer, Device, Error, ErrorKind, ExecContext, Resource, Result};

pub use self::encode::Encoded;

/// The driver maps whole pages of this size. Exporting a smaller allocation would also expose its neighbours.
const PAGE: usize = 2 << 20;

/// This process's exports. The driver does not let a process open its own handles, so they are looked up here.
static EXPORTS: PerProcess<Mutex<HashMap<RawHandle, Buffer>>> = PerProcess::new();

/// Identifies some bytes on a GPU. Any process on the machine can open it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Handle {
    len: usize,
    raw: RawHandle,
}

impl Handle {
    /// Reads what Arrow C++'s `CudaIpcMemHandle::Serialize` writes: a native-endian 64-bit size and then, unless that
    /// is zero, the driver's 64 bytes.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let invalid = |message| Error::new(ErrorKind::InvalidData, message);
        let wrong_len =
            || invalid(format!("a handle has 72 bytes, or 8 if it is empty, not {}", bytes.len()));
        let (len, raw) = bytes.split_first_chunk().ok_or_else(wrong_len)?;
        let len = i64::from_ne_bytes(*len);
        let len = usize::try_from(len).map_err(|_| invalid(format!("the handle's size is {len}")))?;
        let raw =
            if len == 0 && raw.is_empty() { [0; 64] } else { raw.try_into().map_err(|_| wrong_len())? };
        Ok(Self { len, raw })
    }

    /// Writes what Arrow C++'s `CudaIpcMemHandle::FromBuffer` reads.
    pub fn to_bytes(&self) -> Vec<u8> {
        [&self.len.to_ne_bytes()[..], if self.len == 0 { &[] } else { &self.raw }].concat()
    }

    /// Maps the bytes, without a copy. Read them with `IpcReaderBuilder::read_buffer`, and give it the schema if the
    /// bytes have none.
    ///
    /// The bytes are unmapped when the buffer and all its slices have been dropped, and the streams that read them have
    /// finished. To be sure of that before you tell the exporter, synchronise those streams and then drop the buffers,
    /// which unmaps the bytes at once.
    ///
    /// A handle may be opened any number of times, including by the process that [exported](export) it.
    ///
    /// # Safety
    ///
    /// The handle must be unchanged from what its exporter made, and the exporter must have finished writing the bytes.
    /// Until the bytes are unmapped, the exporter must not change them, free them or exit.
    pub unsafe fn open(&self, device: &Device) -> Result<Buffer> {
        check_handles(device)?;
        if self.len == 0 {
            return Ok(Buffer::empty(device));
        }
        let own = EXPORTS.get().lock().get(&self.raw).cloned();
        match own {
            Some(own) if own.device() == device => own.slice(0, self.len),
            Some(own) => Err(Error::new(
                ErrorKind::DeviceMismatch,
                format!(
                    "this process exported the handle from {}, and cannot open it on {device}",
                    own.device()
                ),
            )),
            // SAFETY: the caller makes the same guarantees that `open_handle` needs.
            None => unsafe { open_handle(device, &self.raw, self.len) },
        }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Handle({} bytes)", self.len)
    }
}

/// Exported bytes, which are freed when this is dropped. Keep it until every process that opened the handle has
/// unmapped them.
#[derive(Debug)]
#[must_use = "dropping an export frees what its handle names"]
pub struct Export {
    handle: Handle,
    region: Buffer,
}

impl Export {
    /// The handle for other processes to open.
    pub fn handle(&self) -> Handle {
        self.handle
    }

    /// The exported bytes.
    pub fn buffer(&self) -> &Buffer {
        &self.region
    }

    fn new(encoded: &Encoded, ctx: &ExecContext, out: &Resource) -> Result<Self> {
        let len = encoded.size();
        let whole = encoded.write(len.next_multiple_of(PAGE), ctx, out)?;
        let raw = export_handle(&whole)?;
        let region = whole.slice(0, len)?;
        // Another process cannot wait for this stream, so the writes must finish now.
        ctx.synchronize()?;
        EXPORTS.get().lock().insert(raw, region.clone());
        Ok(Self { handle: Handle { len, raw }, region })
    }
}

impl Drop for Export {
    fn drop(&mut self) {
        // `self.region` still holds the buffer, so nothing is freed under the lock.
        EXPORTS.get().lock().remove(&self.handle.raw);
    }
}

/// Exports a schema, its dictionaries and its batches as an Arrow IPC stream. This copies them on the device, and waits
/// for the copy to finish.
///
/// `out` must be [`Direct`](cuarrow_memory::Direct), or an adaptor over it that keeps its addresses. The export is one
/// allocation from `out`, whose size is a multiple of 2 MiB.
///
/// For a slice, only its own rows are exported. Offsets and bitmaps that must be shifted for that pass through the
/// host. So does a column that has not been validated yet.
pub fn export<'a>(
    schema: &SchemaRef,
    batches: impl IntoIterator<Item = &'a DeviceRecordBatch>,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Export> {
    check_handles(ctx.device())?;
    Export::new(&Encoded::stream(schema, batches, ctx)?, ctx, out)
}

/// Like [`export`], but for one batch with no schema, as Arrow C++'s `cuda::ReadRecordBatch` and
/// `pyarrow.cuda.read_record_batch` expect. That form cannot hold dictionaries.
pub fn export_batch(batch: &DeviceRecordBatch, ctx: &ExecContext, out: &Resource) -> Result<Export> {
    check_handles(ctx.device())?;
    Export::new(&Encoded::batch(batch, ctx)?, ctx, out)
}
