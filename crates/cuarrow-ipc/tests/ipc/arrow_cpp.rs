//! CUDA IPC handles, with Arrow C++ in another process. `benches/peers/arrow_handles.cpp` is the other side.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::{ArrayRef, Int64Array, ListArray, RecordBatch, StringArray};
use cuarrow_column::DeviceRecordBatch;
use cuarrow_harness::device_tests;
use cuarrow_ipc::handle;
use cuarrow_memory::{Device, Direct, ExecContext};

use crate::handles::{from_hex, open, to_hex};

device_tests![each_side_opens_the_others_handle: cuda];

/// The batch that each side builds for itself, to compare with what it receives.
fn rows(rows: std::ops::Range<i32>) -> RecordBatch {
    let numbers: Int64Array =
        rows.clone().map(|row| (row % 3 > 0).then_some(i64::from(row) * 1001)).collect();
    let words: StringArray = rows.clone().map(|row| (row % 5 > 0).then(|| format!("word {row}"))).collect();
    let lists = rows
        .map(|row| (row % 7 > 0).then(|| (0..row % 4).map(move |item| (item != 1).then_some(row + item))));
    let lists = ListArray::from_iter_primitive::<Int32Type, _, _>(lists);
    let columns: [(_, ArrayRef); 3] =
        [("number", Arc::new(numbers)), ("word", Arc::new(words)), ("list", Arc::new(lists))];
    RecordBatch::try_from_iter(columns).unwrap()
}

fn each_side_opens_the_others_handle(device: &Device) {
    let mut command = Command::new(std::env::var_os("CUARROW_ARROW_PEER").unwrap());
    let mut peer = command.arg("handles").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut input = peer.stdin.take().unwrap();
    let mut lines = BufReader::new(peer.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap)
        .filter(|line| !line.starts_with("=="));
    let ctx = ExecContext::new(device).unwrap();
    let out = Direct::new(device);
    let expected = rows(3..1000);

    let theirs = open(from_hex(&lines.next().unwrap()), Some(expected.schema()), &ctx).unwrap();
    assert_eq!(
        theirs.iter().map(|batch| batch.to_host(&ctx).unwrap()).collect::<Vec<_>>(),
        std::slice::from_ref(&expected)
    );
    drop(theirs);

    let ours = DeviceRecordBatch::from_host(&rows(0..1005), &ctx, ctx.temp()).unwrap().slice(3, 997).unwrap();
    for export in
        [handle::export_batch(&ours, &ctx, &out), handle::export(&ours.schema(), [&ours], &ctx, &out)]
    {
        let export = export.unwrap();
        writeln!(input, "{}", to_hex(export.handle())).unwrap();
        assert_eq!(lines.next().unwrap(), "equal");
    }
    drop(input);
    assert!(peer.wait().unwrap().success());
}
