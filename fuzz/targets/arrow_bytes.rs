//! Reads arbitrary Arrow IPC bytes through each kind of source, and downloads the batches.

#![no_main]

use std::sync::LazyLock;

use cuarrow_column::IpcReader;
use cuarrow_memory::{Buffer, Device, ExecContext, Pool};

static POOL: LazyLock<Pool> =
    LazyLock::new(|| Pool::builder(&Device::host()).limit(64 << 20).build().unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let ctx = ExecContext::for_thread(&Device::host()).unwrap();
    let builder = IpcReader::builder();
    // A file starts with eight bytes, of which the reader ignores the last. So that byte can choose the kind of source.
    let reader = match bytes.get(7).map_or(0, |byte| usize::from(*byte) + bytes.len()) % 4 {
        0 => builder.read_bytes(bytes.to_vec(), &ctx, &POOL),
        1 => builder.read(bytes, &ctx, &POOL),
        2 => builder.columns([0]).read_bytes(bytes.to_vec(), &ctx, &POOL),
        _ => builder.read_buffer(Buffer::from_host(bytes, &ctx, &POOL).unwrap(), &ctx, &POOL),
    };
    reader.into_iter().flatten().flatten().for_each(|batch| _ = batch.to_host(&ctx));
    assert_eq!(POOL.report().live_bytes, 0);
});
