//! Importing an array: making a [`DeviceArray`] over the buffers of a producer's C structs.

use std::cell::LazyCell;
use std::ffi::c_void;
use std::sync::Arc;
use std::{ptr, slice};

use arrow_buffer::Buffer as HostBuffer;
use arrow_schema::{DataType, SchemaRef};
use bytes::Bytes;
use cuarrow_memory::cuda::RawEvent;
use cuarrow_memory::{Buffer, Error, ErrorKind, Event, ExecContext, MemoryKind, Result, check_same_device};
use smallvec::SmallVec;

use super::array::{ArrowDeviceArray, RawArray, as_batch};
use super::export::{exported_buffer, is_as_exported, is_own_export, withheld_validity};
use crate::array::{DeviceArray, mark_checked, whole_if_unchecked};
use crate::batch::DeviceRecordBatch;
use crate::error::{in_column, invalid_data, non_negative};
use crate::layout::{Extent, Layout, check_type, child_types};
use crate::structure::Parts;

impl ArrowDeviceArray {
    /// Imports the array, which must be on the context's device. The array is released, perhaps on a background thread,
    /// when the last of its buffers has been dropped and the streams that used them have finished. On an error, it is
    /// released at once.
    ///
    /// Every stream that reads the result waits for the array's `sync_event`. The interface does not give the sizes of
    /// the data of strings and views, so this call downloads them, which waits for `ctx`. An array that this library
    /// exported comes back as it was, on its resource. A buffer that is not aligned for its elements is copied; on a
    /// GPU, the copy is on `ctx.temp()`.
    ///
    /// # Safety
    ///
    /// The array has this type, and nothing changes its buffers until it is released.
    pub unsafe fn into_array(self, data_type: &DataType, ctx: &ExecContext) -> Result<DeviceArray> {
        // SAFETY: the caller's promise.
        unsafe { import(self, data_type, ctx) }
    }

    /// As [`into_array`](Self::into_array), for a batch.
    ///
    /// # Safety
    ///
    /// The array is a struct of the schema's fields, and nothing changes its buffers until it is released.
    pub unsafe fn into_batch(self, schema: SchemaRef, ctx: &ExecContext) -> Result<DeviceRecordBatch> {
        // SAFETY: the caller's promise.
        as_batch(&unsafe { self.into_array(&DataType::Struct(schema.fields().clone()), ctx) }?, schema, ctx)
    }
}

/// Moves the array into the wrapper that `wrap` makes, and returns a view of the array. Releasing the view drops the
/// wrapper, so the wrapper controls how the producer's release callback runs: with a lock held, for example. An array
/// that is released, or that this library exported, is returned as it is.
///
/// # Safety
///
/// The wrapper keeps the array until it is dropped.
pub unsafe fn with_owner<T: Send + Sync + 'static>(
    array: ArrowDeviceArray,
    wrap: impl FnOnce(ArrowDeviceArray) -> T,
) -> ArrowDeviceArray {
    unsafe extern "C" fn release<T>(node: *mut RawArray) {
        // SAFETY: the consumer calls this once, with the view that is made below, whose private data is a box of `T`.
        let owner = unsafe {
            (*node).release = None;
            Box::from_raw((*node).private_data.cast::<T>())
        };
        drop(owner);
    }
    // This library's own exports are recognised by their callback.
    if array.array.release.is_none() || is_own_export(&array.array) {
        return array;
    }
    let node = RawArray { release: None, ..array.array };
    let mut view = ArrowDeviceArray { array: node, ..array };
    view.array.private_data = Box::into_raw(Box::new(wrap(array))).cast();
    view.array.release = Some(release::<T>);
    view
}

/// Imports an array that the caller may go on holding, to choose the thread on which it is released.
///
/// # Safety
///
/// As [`ArrowDeviceArray::into_array`].
pub(super) unsafe fn import(
    array: impl Into<Arc<ArrowDeviceArray>>,
    data_type: &DataType,
    ctx: &ExecContext,
) -> Result<DeviceArray> {
    let array = array.into();
    check_type(data_type)?;
    check_live(&array.array)?;
    let (kind, device) = (array.kind()?, array.device()?);
    check_same_device("array", &device, "context", ctx.device())?;
    let event = Some(array.sync_event).filter(|event| !event.is_null() && kind != MemoryKind::Host);
    // SAFETY: for CUDA's kinds of memory, the specification makes this a pointer to an event.
    let written = event.map(|event| unsafe { RawEvent::follow(event, ctx.stream()) }).transpose()?;
    let import = Import { root: array, kind, written, ctx };
    import.array(&import.root.array, data_type)
}

/// Reads a buffer in CPU memory without a download, which would use staging memory that is not the caller's. Bytes
/// received from another process are copied.
///
/// # Safety
///
/// The buffer was imported from CPU memory. Such memory has no event, so its writes had finished when it was exported.
pub(super) unsafe fn cpu_bytes(buffer: &Buffer) -> Result<HostBuffer> {
    struct InPlace(Buffer);
    impl AsRef<[u8]> for InPlace {
        fn as_ref(&self) -> &[u8] {
            // SAFETY: the buffer is not empty, and keeps alive CPU memory of this process that nothing writes any more.
            unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.0.address()), self.0.len()) }
        }
    }
    if buffer.is_empty() {
        return Ok(HostBuffer::default());
    }
    if !buffer.is_received() {
        return Ok(Bytes::from_owner(InPlace(buffer.clone())).into());
    }
    let mut copy = Vec::<u8>::new();
    copy.try_reserve_exact(buffer.len()).map_err(|cause| {
        Error::new(ErrorKind::OutOfMemory, "cannot hold a copy of a received buffer").with_source(cause)
    })?;
    // SAFETY: the buffer keeps its bytes mapped, and the vector has room for them all.
    unsafe {
        copy.as_mut_ptr()
            .copy_from_nonoverlapping(ptr::with_exposed_provenance(buffer.address()), buffer.len());
        copy.set_len(buffer.len());
    }
    Ok(copy.into())
}

/// The state of one import. Every node that it visits is reached from the root, which follows the specification.
struct Import<'a> {
    root: Arc<ArrowDeviceArray>,
    kind: MemoryKind,
    written: Option<Event>,
    ctx: &'a ExecContext,
}

impl Import<'_> {
    fn array(&self, node: &RawArray, data_type: &DataType) -> Result<DeviceArray> {
        check_live(node)?;
        let (layout, len) = (Layout::of(data_type)?, non_negative(node.length, "its length")?);
        // An empty array need have no buffers.
        let offset = if len == 0 { 0 } else { non_negative(node.offset, "its offset")? };
        let (rows, extents) = (offset + len, layout.extents());
        let (first, given) =
            (usize::from(layout.has_validity()), non_negative(node.n_buffers, "its number of buffers")?);
        let needed = first + extents.len();
        let has_right_count = match layout {
            Layout::Views => given > needed,
            // Some producers give a `Null` array one buffer: a null pointer for validity bits.
            Layout::Null => given <= 1,
            _ => given == needed,
        };
        if !has_right_count || given > 0 && node.buffers.is_null() {
            return Err(invalid_data(format!(
                "{data_type} cannot have {given} buffers, or a null list of them"
            )));
        }

        let has_nulls = first == 1 && node.null_count != 0 && !self.pointer(node, 0).is_null();
        let (validity, null_count) = if has_nulls {
            (Some(self.buffer(node, 0, || Ok(rows.div_ceil(8)))?), usize::try_from(node.null_count).ok())
        } else if first == 1 {
            // SAFETY: the node has been checked to be live.
            let withheld = unsafe { withheld_validity(node) };
            let withheld = withheld.filter(|bits| node.null_count <= 0 && bits.device() == self.ctx.device());
            (withheld.cloned(), Some(usize::try_from(node.null_count).unwrap_or(0)))
        } else {
            (None, None)
        };
        let mut buffers = SmallVec::<[Buffer; 2]>::new();
        for (index, extent) in extents.into_iter().enumerate() {
            let size = || match (extent, layout) {
                _ if len == 0 => Ok(0),
                (Extent::Bits, _) => Ok(rows.div_ceil(8)),
                (Extent::Rows(element), _) => Ok(rows.saturating_mul(element.width)),
                (Extent::Offsets(element), _) => Ok((rows + 1).saturating_mul(element.width)),
                (Extent::Any, Layout::Bytes(width)) => {
                    Ok(self.sizes(&buffers[0].slice(rows * width, width)?, width)?[0])
                }
                (Extent::Any, _) => Ok(0),
            };
            let align = match extent {
                Extent::Rows(element) | Extent::Offsets(element) => element.align,
                Extent::Bits | Extent::Any => 1,
            };
            buffers.push(self.aligned(self.buffer(node, first + index, size)?, align)?);
        }
        if layout == Layout::Views {
            let sizes = LazyCell::new(|| {
                self.sizes(&self.buffer(node, given - 1, || Ok((given - 1 - needed).saturating_mul(8)))?, 8)
            });
            for index in needed..given - 1 {
                let size = |sizes: &Vec<usize>| sizes.get(index - needed).copied().unwrap_or(0);
                buffers.push(self.buffer(node, index, || sizes.as_ref().map(size).map_err(Error::clone))?);
            }
        }
        let children = self.children(node, data_type)?;
        let array =
            Parts { data_type: data_type.clone(), offset, len, null_count, validity, buffers, children }
                .build()?;
        // SAFETY: the node is live. This library validates what it exports, the node is unchanged since then, and its
        // children are known to be valid.
        unsafe {
            if is_as_exported(node, &array)
                && array.children().iter().all(|child| whole_if_unchecked(child).is_none())
            {
                mark_checked(&array);
            }
        }
        Ok(array)
    }

    /// The buffer, or a copy of it if it is not aligned. The interface only recommends alignment, and the JVM and
    /// Flight give buffers that lack it.
    fn aligned(&self, buffer: Buffer, align: usize) -> Result<Buffer> {
        if buffer.is_empty() || buffer.address().is_multiple_of(align) {
            return Ok(buffer);
        } else if self.kind != MemoryKind::Host {
            return buffer.copy(self.ctx, self.ctx.temp());
        }
        // SAFETY: the buffer belongs to this import, which is of CPU memory.
        let copy = HostBuffer::from_slice_ref(unsafe { cpu_bytes(&buffer) }?.as_slice());
        let (address, len) = (copy.as_ptr().expose_provenance(), copy.len());
        // SAFETY: the copy has these bytes, keeps them, and never changes them.
        Ok(unsafe { Buffer::from_foreign(self.ctx.device(), MemoryKind::Host, address, len, None, copy) })
    }

    fn children(&self, node: &RawArray, data_type: &DataType) -> Result<Vec<DeviceArray>> {
        let types = child_types(data_type);
        let nodes = match data_type {
            DataType::Dictionary(..) => slice::from_ref(&node.dictionary),
            _ if node.n_children != types.len() as i64 || !types.is_empty() && node.children.is_null() => {
                return Err(invalid_data(format!(
                    "{data_type} cannot have {} children, or a null list of them",
                    node.n_children
                )));
            }
            _ if types.is_empty() => &[],
            // SAFETY: the list has `n_children` pointers.
            _ => unsafe { slice::from_raw_parts(node.children, types.len()) },
        };
        let child = |(index, (&child, child_type)): (usize, (&*mut RawArray, _))| {
            // SAFETY: a pointer to a child is valid while the root is live.
            let child = unsafe { child.as_ref() }.ok_or_else(|| invalid_data("it is a null pointer"));
            child.and_then(|child| self.array(child, child_type)).map_err(|error| match data_type {
                DataType::Struct(fields) => in_column(&fields[index], error),
                _ => error.context(format!("child {index}")),
            })
        };
        nodes.iter().zip(types).enumerate().map(child).collect()
    }

    /// One of a node's buffer pointers. `index` must be below the node's number of buffers.
    fn pointer(&self, node: &RawArray, index: usize) -> *const c_void {
        // SAFETY: the list is not null, and has `n_buffers` pointers.
        unsafe { node.buffers.add(index).read() }
    }

    fn buffer(&self, node: &RawArray, index: usize, size: impl FnOnce() -> Result<usize>) -> Result<Buffer> {
        let (pointer, device) = (self.pointer(node, index), self.ctx.device());
        // SAFETY: the node has been checked to be live.
        if let Some(exported) = unsafe { exported_buffer(node, index, pointer) } {
            let elsewhere = || {
                Error::new(
                    ErrorKind::DeviceMismatch,
                    format!("buffer {index} is on {}, not {device}", exported.device()),
                )
            };
            return (exported.device() == device).then(|| exported.clone()).ok_or_else(elsewhere);
        }
        match (size()?, pointer.expose_provenance()) {
            (0, _) => Ok(Buffer::empty(device)),
            (size, address) if address == 0 || size > (isize::MAX as usize).saturating_sub(address) => {
                Err(invalid_data(format!("buffer {index} cannot have {size} bytes at {pointer:p}")))
            }
            // SAFETY: by the specification, the buffer has this size, and its writes have finished once the event
            // completes. The root keeps it alive, and the importer has promised that it does not change.
            (size, address) => Ok(unsafe {
                Buffer::from_foreign(
                    device,
                    self.kind,
                    address,
                    size,
                    self.written.clone(),
                    self.root.clone(),
                )
            }),
        }
    }

    /// Reads signed integers of this width as sizes. Some producers keep the sizes of views in CPU memory, and a
    /// download works there too.
    fn sizes(&self, buffer: &Buffer, width: usize) -> Result<Vec<usize>> {
        let size = |bytes: &[u8]| match *bytes {
            [a, b, c, d] => i32::from_ne_bytes([a, b, c, d]).into(),
            _ => bytes.try_into().map_or(-1, i64::from_ne_bytes),
        };
        let bytes = match self.kind {
            // SAFETY: the buffer belongs to this import, which is of CPU memory.
            MemoryKind::Host => unsafe { cpu_bytes(buffer) }?,
            _ => buffer.to_host(self.ctx)?.into(),
        };
        bytes.chunks_exact(width).map(|bytes| non_negative(size(bytes), "the size of its data")).collect()
    }
}

fn check_live(node: &RawArray) -> Result<()> {
    node.release
        .map(drop)
        .ok_or_else(|| Error::new(ErrorKind::InvalidArgument, "the array has been released"))
}
