//! A memory resource of your own: `cargo run -p cuarrow --features testing --example own_resource`

use std::alloc::Layout;
use std::collections::HashMap;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::thread;

use cuarrow::arrow::array::record_batch;
use cuarrow::memory::{Allocation, MemoryKind, MemoryResource};
use cuarrow::prelude::*;
use cuarrow::testing::assert_resource_conforms;
use cuarrow::{Error, ErrorKind, Result};

/// Takes a little more than it is asked for, so that a kernel may load a whole vector at the end of a buffer.
#[derive(Debug)]
struct Padded {
    upstream: Resource,
    /// The upstream's larger allocation behind each of ours, by address.
    wholes: Mutex<HashMap<usize, Allocation>>,
}

// SAFETY: each allocation is the start of one of the upstream's, which is made and freed on the same streams.
unsafe impl MemoryResource for Padded {
    fn device(&self) -> &Device {
        self.upstream.device()
    }

    fn kind(&self) -> MemoryKind {
        self.upstream.kind()
    }

    fn allocate(&self, layout: Layout, stream: &Stream) -> Result<Allocation> {
        let padded = Layout::from_size_align(layout.size() + 64, layout.align());
        let padded =
            padded.map_err(|cause| Error::new(ErrorKind::OutOfMemory, "too large").with_source(cause))?;
        let whole = self.upstream.allocate(padded, stream)?;
        // SAFETY: it is the only part, and the whole is kept until it comes back. A part can be sent if the whole can.
        let part = unsafe { whole.carve(0, layout, 0) };
        self.wholes.lock().unwrap().insert(whole.address(), whole);
        part
    }

    unsafe fn deallocate(&self, allocation: Allocation, stream: &Stream) {
        let whole = self.wholes.lock().unwrap().remove(&allocation.address()).expect("it was allocated here");
        // SAFETY: it came from the upstream, and the caller vouches for the stream.
        unsafe { self.upstream.deallocate(whole, stream) }
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = Device::detect();
    let (ctx, pool) = (ExecContext::new(&device)?, Pool::new(&device)?);
    let padded = || Resource::new(Padded { upstream: pool.clone().into(), wholes: Mutex::default() });
    assert_resource_conforms(padded);

    let (batch, out) = (record_batch!(("n", Int32, [5, 6, 7]))?, padded());
    let (ours, theirs) = UnixStream::pair()?;
    let receiver = thread::spawn(|| Receiver::builder().over(theirs)?.collect::<Result<Vec<_>>>());
    let mut sender = Request::from_socket(ours, None)?.forbid_copies().reply(batch.schema(), &ctx, &out)?;
    sender.send(&DeviceRecordBatch::from_host(&batch, &ctx, &out)?)?;
    sender.finish()?;
    assert_eq!(receiver.join().unwrap()?[0].to_host(&ctx)?, batch);
    println!("it conforms, and its buffers are sent with no copy");
    Ok(())
}
