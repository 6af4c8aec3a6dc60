//! Making a stream of some batches, in the way that its reader needs.

use bytes::Bytes;
use cuarrow_column::DeviceRecordBatch;
use cuarrow_memory::{Device, Event, Result};

use crate::copying::{Copying, to_host_memory};
use crate::protocol::{DEFAULT_WINDOW, Feed, Terms};

/// Copies on the host are kept few, since a reader copies each again before it takes the next.
const HOST_WINDOW: usize = 2;

/// How batches that are in shareable memory get to one reader.
pub(crate) struct Route {
    /// Theirs.
    pub(crate) device: Device,
    pub(crate) copying: Copying,
    /// Whether they must end up in host memory.
    pub(crate) is_to_host: bool,
    /// What must complete before the reader gets any memory.
    pub(crate) preconditions: Vec<Event>,
}

impl Route {
    /// `schema` is encoded.
    pub(crate) fn feed(
        self,
        schema: Bytes,
        batches: impl Iterator<Item = Result<DeviceRecordBatch>> + Send + 'static,
    ) -> Result<(Terms, Feed)> {
        let Self { device, mut copying, is_to_host, mut preconditions } = self;
        let mut crossing = is_to_host.then(to_host_memory).transpose()?;
        let is_private = matches!(copying, Copying::Everything { .. });
        let describe = move |batch: Result<DeviceRecordBatch>| {
            let batch = if is_private { copying.copy(&batch?)?.0 } else { batch? };
            let batch =
                crossing.as_mut().map(|crossing| crossing.batch(&batch)).transpose()?.unwrap_or(batch);
            let mut outgoing = copying.describe(&batch)?;
            outgoing.prepare(&[])?;
            outgoing.wait_for(std::mem::take(&mut preconditions));
            Ok(outgoing)
        };
        let (device, window) =
            if is_to_host { (Device::host(), HOST_WINDOW) } else { (device, DEFAULT_WINDOW) };
        let feed = Feed { batches: Box::new(batches.map(describe)), is_slow: is_private || is_to_host };
        Ok((Terms { device: device.uuid(), schema, window: window as u32 }, feed))
    }
}
