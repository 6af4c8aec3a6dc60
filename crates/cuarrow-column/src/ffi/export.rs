//! Exporting an array: making the C structs that lend its buffers to a consumer.

use std::ffi::c_void;
use std::sync::Arc;
use std::{panic, ptr};

use arrow_schema::DataType;
use cuarrow_memory::cuda::RawEvent;
use cuarrow_memory::foreign::legacy_stream;
use cuarrow_memory::{Buffer, BufferMut, ExecContext, Result, Stream, check_same_device};

use super::array::{ArrowDeviceArray, RawArray, as_struct, device_code};
use crate::array::DeviceArray;
use crate::batch::DeviceRecordBatch;
use crate::error::in_column;
use crate::layout::{Extent, Layout};
use crate::transfer::{null_count_on_host, validate_on_host};

impl ArrowDeviceArray {
    /// Exports an array for a consumer that will use it on the stream `consumer`.
    ///
    /// That stream waits for the array's writes, and so does `sync_event`. With no stream, and on the host device, this
    /// call waits for the writes instead, so the array can be read at once. The memory is not reused until the array
    /// has been released and the stream, by default CUDA's legacy stream, has finished the work that it had by then.
    /// The consumer may move children out, and they may outlive their parent.
    ///
    /// Offsets, keys and text that came from outside are validated first, through a download. `compute::validate` is
    /// faster, and leaves nothing for this call to check.
    ///
    /// Null counts are exact. An unknown count is worked out from a download, which waits for `ctx`. The sizes of a
    /// view array's data buffers are in the context's staging memory, which both the GPU and the CPU can read.
    pub fn from_array(array: &DeviceArray, consumer: Option<&Stream>, ctx: &ExecContext) -> Result<Self> {
        let (array, sync_event) = export(array, consumer, ctx)?;
        let (device_type, device_id) = device_code(ctx.device());
        Ok(Self { array, device_id, device_type, sync_event, reserved: [0; 3] })
    }

    /// As [`from_array`](Self::from_array), for a batch.
    pub fn from_batch(
        batch: &DeviceRecordBatch,
        consumer: Option<&Stream>,
        ctx: &ExecContext,
    ) -> Result<Self> {
        for (column, field) in batch.columns().iter().zip(batch.schema().fields()) {
            validate_on_host(column, ctx).map_err(|error| in_column(field, error))?;
        }
        Self::from_array(&as_struct(batch)?, consumer, ctx)
    }
}

/// The private data of one exported `ArrowArray`. It holds only that level's buffers, so that releasing one column
/// frees the column's memory.
struct PrivateData {
    /// These include validity bits that show no nulls. The consumer gets a null pointer for them, but an array that
    /// comes back has them again, and so holds the same allocations as before.
    buffers: Vec<Option<Buffer>>,
    pointers: Vec<*const c_void>,
    /// A dictionary's values count as its child.
    children: Vec<RawArray>,
    child_pointers: Vec<*mut RawArray>,
    /// The shape that was validated, to tell whether an array that comes back is unchanged.
    shape: ExportedShape,
    /// Work on another library's stream delays a free only if it was queued before the stream's handle was dropped. So
    /// the handle is kept until the array is released.
    _consumer: Stream,
    _event: Arc<RawEvent>,
}

/// An array's type, rows and null count, and the lengths of its children.
type ExportedShape = (DataType, [usize; 3], Vec<usize>);

fn shape_of(array: &DeviceArray, null_count: usize) -> ExportedShape {
    let children = array.children().iter().map(DeviceArray::len).collect();
    (array.data_type().clone(), [array.offset(), array.len(), null_count], children)
}

/// Returns the root `ArrowArray`, and its `sync_event`.
fn export(
    array: &DeviceArray,
    consumer: Option<&Stream>,
    ctx: &ExecContext,
) -> Result<(RawArray, *const c_void)> {
    let must_wait = consumer.is_none();
    let consumer = match consumer {
        Some(consumer) => {
            check_same_device("context", ctx.device(), "consumer", consumer.device())?;
            consumer.clone()
        }
        None if ctx.device().cuda_ordinal().is_none() => ctx.stream().clone(),
        None => legacy_stream(ctx.device())?,
    };
    validate_on_host(array, ctx)?;
    let pending = PendingExport::of(array, &consumer, ctx)?;
    // A consumer that gave no stream may ignore the event too, so the writes must have finished.
    let event = Arc::new(if must_wait {
        pending.wait_for_writes().map(|()| RawEvent::default())
    } else {
        RawEvent::of(&consumer)
    }?);
    Ok((pending.finish(&consumer, &event), event.as_ptr()))
}

/// One level of an export, after the consumer's stream has been made to wait for its buffers and before its C struct is
/// made.
struct PendingExport<'a> {
    array: &'a DeviceArray,
    has_dictionary: bool,
    null_count: usize,
    buffers: Vec<Option<Buffer>>,
    children: Vec<PendingExport<'a>>,
}

impl<'a> PendingExport<'a> {
    fn of(array: &'a DeviceArray, consumer: &Stream, ctx: &ExecContext) -> Result<Self> {
        let (layout, null_count) = (Layout::of(array.data_type())?, null_count_on_host(array, ctx)?);
        let mut data_buffers = array.buffers().to_vec();
        match layout.extents().first() {
            // The interface requires the one offset that an empty array may have left out.
            Some(Extent::Offsets(offset)) if data_buffers[0].len() < offset.width => {
                data_buffers[0] = BufferMut::zeroed(offset.width, ctx, ctx.temp())?.freeze();
                // The caller may have waited for the array's own writes, and so count on it being ready.
                data_buffers[0].wait_for_write()?;
            }
            _ if layout == Layout::Views => data_buffers.push(sizes(&data_buffers[1..], ctx)?),
            _ => {}
        }
        let validity = layout.has_validity().then(|| array.validity().cloned());
        let buffers: Vec<_> = validity.into_iter().chain(data_buffers.into_iter().map(Some)).collect();
        buffers.iter().flatten().try_for_each(|buffer| buffer.ptr(consumer).map(drop))?;
        let children =
            array.children().iter().map(|child| Self::of(child, consumer, ctx)).collect::<Result<_>>()?;
        Ok(Self {
            array,
            has_dictionary: matches!(layout, Layout::Dictionary(_)),
            null_count,
            buffers,
            children,
        })
    }

    fn wait_for_writes(&self) -> Result<()> {
        self.buffers.iter().flatten().try_for_each(Buffer::wait_for_write)?;
        self.children.iter().try_for_each(Self::wait_for_writes)
    }

    fn finish(self, consumer: &Stream, event: &Arc<RawEvent>) -> RawArray {
        let Self { array, has_dictionary, null_count, buffers, children } = self;
        let mut private = PrivateData {
            pointers: buffers.iter().map(|buffer| buffer.as_ref().map_or(ptr::null(), pointer_to)).collect(),
            buffers,
            children: children.into_iter().map(|child| child.finish(consumer, event)).collect(),
            child_pointers: Vec::new(),
            shape: shape_of(array, null_count),
            _consumer: consumer.clone(),
            _event: event.clone(),
        };
        if null_count == 0 && array.validity().is_some() {
            private.pointers[0] = ptr::null();
        }
        let (first, count) =
            (private.children.as_mut_ptr(), if has_dictionary { 0 } else { private.children.len() });
        private.child_pointers = (0..count).map(|index| first.wrapping_add(index)).collect();
        RawArray {
            length: array.len() as i64,
            null_count: null_count as i64,
            offset: array.offset() as i64,
            n_buffers: private.pointers.len() as i64,
            n_children: count as i64,
            buffers: private.pointers.as_mut_ptr(),
            children: if count == 0 { ptr::null_mut() } else { private.child_pointers.as_mut_ptr() },
            dictionary: if has_dictionary { first } else { ptr::null_mut() },
            release: Some(RELEASE),
            private_data: Box::into_raw(Box::new(private)).cast(),
        }
    }
}

fn pointer_to(buffer: &Buffer) -> *const c_void {
    if buffer.is_empty() { ptr::null() } else { ptr::with_exposed_provenance(buffer.address()) }
}

/// The sizes of a view array's data buffers. The specification puts them on the device, but Arrow C++ reads them on the
/// CPU. Pinned memory serves both.
fn sizes(buffers: &[Buffer], ctx: &ExecContext) -> Result<Buffer> {
    let mut sizes = BufferMut::zeroed(8 * buffers.len(), ctx, ctx.staging())?;
    for (size, buffer) in sizes.as_host_slice_mut()?.chunks_exact_mut(8).zip(buffers) {
        size.copy_from_slice(&buffer.len().to_ne_bytes());
    }
    Ok(sizes.freeze())
}

/// The callback is held in a static so that it has one address, by which this library recognises its own exports.
static RELEASE: unsafe extern "C" fn(*mut RawArray) = release;

unsafe extern "C" fn release(node: *mut RawArray) {
    // SAFETY: the consumer calls this once, on a node from `finish`.
    let private = unsafe {
        (*node).release = None;
        Box::from_raw((*node).private_data.cast::<PrivateData>())
    };
    // The drop may run a user's resource, which may panic. Children that were not moved out are released as they drop.
    _ = panic::catch_unwind(panic::AssertUnwindSafe(|| drop(private)));
}

pub(super) fn is_own_export(node: &RawArray) -> bool {
    node.release.is_some_and(|release| ptr::fn_addr_eq(release, RELEASE))
}

/// A node's private data, if this library exported the node.
///
/// # Safety
///
/// The node is live.
unsafe fn private_data_of(node: &RawArray) -> Option<&PrivateData> {
    // SAFETY: this library's callback is only ever paired with this private data, which lasts as long as the node.
    is_own_export(node).then(|| unsafe { &*node.private_data.cast::<PrivateData>() })
}

/// The buffer behind one of a node's pointers, if this library exported the node.
///
/// # Safety
///
/// The node is live.
pub(super) unsafe fn exported_buffer(
    node: &RawArray,
    index: usize,
    pointer: *const c_void,
) -> Option<&Buffer> {
    // SAFETY: the caller's promise.
    unsafe { private_data_of(node) }?
        .buffers
        .get(index)?
        .as_ref()
        .filter(|buffer| pointer_to(buffer) == pointer)
}

/// The validity bits that this library left out when it exported a node with no nulls. Gives `None` if the node now has
/// other rows, which may be null in those bits.
///
/// # Safety
///
/// The node is live.
pub(super) unsafe fn withheld_validity(node: &RawArray) -> Option<&Buffer> {
    // SAFETY: the caller's promise.
    let PrivateData { buffers, shape: (data_type, rows, _), .. } = unsafe { private_data_of(node) }?;
    let [offset, len, null_count] = rows.map(|number| number as i64);
    let is_within = offset <= node.offset && node.offset.saturating_add(node.length) <= offset + len;
    let has_validity = Layout::of(data_type).is_ok_and(|layout| layout.has_validity());
    buffers.first()?.as_ref().filter(|_| has_validity && null_count == 0 && is_within)
}

/// Whether this library exported a node, and `array` has exactly the rows and buffers that were exported.
///
/// # Safety
///
/// The node is live.
pub(super) unsafe fn is_as_exported(node: &RawArray, array: &DeviceArray) -> bool {
    // SAFETY: the caller's promise.
    unsafe { private_data_of(node) }.zip(array.known_null_count()).is_some_and(|(private, null_count)| {
        // A view array has one more buffer in the interface, which holds the sizes of its data buffers.
        let count = array.own_buffers().count()
            + usize::from(Layout::of(array.data_type()).is_ok_and(|layout| layout == Layout::Views));
        private.shape == shape_of(array, null_count)
            && private.buffers.iter().flatten().count() == count
            && private
                .buffers
                .iter()
                .flatten()
                .zip(array.own_buffers())
                .all(|(a, b)| (pointer_to(a), a.len()) == (pointer_to(b), b.len()))
    })
}
