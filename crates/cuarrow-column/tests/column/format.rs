//! Arrow's IPC format, against arrow-rs's writers and readers.

use std::collections::HashMap;
use std::io::Cursor;

use arrow_ipc::reader::{FileReader, StreamReader};
use cuarrow_memory::PinnedPool;
use cuarrow_testing::assert_resource_contract;

use crate::heap;
use crate::support::*;

device_tests![
    every_type_is_read_in_every_way,
    compressed_bodies_are_read_from_the_host_only,
    the_old_framing_and_metadata_are_read,
    dictionaries_grow_and_are_replaced,
    a_body_is_uploaded_in_one_piece,
    only_the_picked_columns_are_uploaded,
    custom_metadata_survives,
    a_schema_may_come_beside_the_bytes,
    streaming_holds_one_batch_on_the_host,
    reading_keeps_the_contract,
    what_is_written_is_read_by_arrow,
    an_unchanged_dictionary_is_downloaded_once,
];

/// Two batches that share their dictionaries, as those of a file must. Neither has an offset.
fn batches_of(types: Vec<DataType>) -> [RecordBatch; 2] {
    let batch = Generator::new(1).batch(&schema_of(types), 21);
    let batch = arrow_select::take::take_record_batch(&batch, &UInt8Array::from_iter_values(0..21)).unwrap();
    [batch.clone(), batch]
}

fn every_type_is_read_in_every_way(device: &Device) {
    let ((ctx, out), batches) = (setup(device), batches_of(data_types()));
    for bytes in written(&batches, IpcWriteOptions::try_new(8, false, MetadataVersion::V5).unwrap()) {
        SOURCE_KINDS.into_iter().for_each(|source_kind| {
            assert!(source_kind.read(&bytes, &ctx, &out).unwrap() == batches, "{source_kind:?}")
        });
    }
    assert_eq!(out.usage().current_bytes, 0);
}

fn compressed_bodies_are_read_from_the_host_only(device: &Device) {
    let ((ctx, out), batches) = (setup(device), batches_of(data_types()));
    for (codec, name) in [(CompressionType::LZ4_FRAME, "LZ4"), (CompressionType::ZSTD, "ZSTD")] {
        for bytes in written(&batches, IpcWriteOptions::default().try_with_compression(Some(codec)).unwrap())
        {
            assert!(SourceKind::Reader.read(&bytes, &ctx, &out).unwrap() == batches);
            assert_fails(
                SourceKind::Device.read(&bytes, &ctx, &out),
                ErrorKind::Unsupported,
                &format!("compressed with {name}"),
            );
        }
    }
}

fn the_old_framing_and_metadata_are_read(device: &Device) {
    // Runs came after version 4.
    let types = data_types().into_iter().filter(|data_type| !data_type.to_string().contains("RunEndEncoded"));
    let ((ctx, out), batches) = (setup(device), batches_of(types.collect()));
    for is_old_framing in [false, true] {
        for bytes in
            written(&batches, IpcWriteOptions::try_new(8, is_old_framing, MetadataVersion::V4).unwrap())
        {
            [SourceKind::Reader, SourceKind::Device]
                .into_iter()
                .for_each(|source_kind| assert!(source_kind.read(&bytes, &ctx, &out).unwrap() == batches));
        }
    }
}

/// A batch whose one column names each of `words` in turn.
fn dictionary_batch(words: &[&str]) -> RecordBatch {
    let keys = Int8Array::from_iter_values((0..words.len() as i8).rev());
    let column = DictionaryArray::new(keys, Arc::new(StringArray::from(words.to_vec())));
    RecordBatch::try_from_iter([("code", Arc::new(column) as ArrayRef)]).unwrap()
}

fn dictionaries_grow_and_are_replaced(device: &Device) {
    let (ctx, out) = setup(device);
    let batches = [&["a"][..], &["a", "bb"], &["a", "bb"], &["a", "bb", "c"], &["other"], &["other", "d"]]
        .map(dictionary_batch);
    let deltas = IpcWriteOptions::default().with_dictionary_handling(DictionaryHandling::Delta);
    for source_kind in SOURCE_KINDS {
        assert_eq!(source_kind.read(&streamed(&batches, deltas.clone()), &ctx, &out).unwrap(), batches);
        assert_eq!(
            source_kind.read(&written(&batches[..4], deltas.clone())[1], &ctx, &out).unwrap(),
            batches[..4]
        );
    }
}

fn a_body_is_uploaded_in_one_piece(device: &Device) {
    let (ctx, out) = setup(device);
    let [stream, _] =
        written(&batches_of(vec![DataType::Int64, DataType::Utf8, DataType::Boolean]), Default::default());
    SourceKind::Reader.read(&stream, &ctx, &out).unwrap();
    assert_eq!(out.usage().total_count, 2);
    SourceKind::Device.read(&stream, &ctx, &out).unwrap();
    assert_eq!(out.usage().total_count, 2);
}

fn only_the_picked_columns_are_uploaded(device: &Device) {
    let keyed = |values: DataType| DataType::Dictionary(DataType::Int8.into(), values.into());
    let types = vec![
        DataType::Utf8View,
        keyed(DataType::FixedSizeBinary(9000)),
        DataType::Int8,
        DataType::FixedSizeBinary(9000),
        keyed(DataType::Int8),
    ];
    let batches = batches_of(types);
    for options in [None, Some(CompressionType::ZSTD)]
        .map(|codec| IpcWriteOptions::default().try_with_compression(codec))
    {
        let ((ctx, out), [_, file]) = (setup(device), written(&batches, options.unwrap()));
        for columns in [vec![4, 2, 4], vec![]] {
            let reader = SourceKind::Bytes
                .open(IpcReader::builder().columns(columns.clone()), &file, &ctx, &out)
                .unwrap();
            let expected = batches[0].project(&columns).unwrap();
            assert_eq!(reader.schema(), expected.schema());
            assert_eq!(
                reader.map(|batch| batch.unwrap().to_host(&ctx).unwrap()).collect::<Vec<_>>(),
                [expected.clone(), expected]
            );
        }
        assert!(out.usage().total_bytes < 1000, "{:?}", out.usage());
        assert_fails(
            SourceKind::Bytes.open(IpcReader::builder().columns([5]), &file, &ctx, &out),
            ErrorKind::InvalidArgument,
            "5",
        );
    }
}

fn custom_metadata_survives(device: &Device) {
    let (ctx, out) = setup(device);
    let pair = |value: &str| HashMap::from([("about".to_owned(), value.to_owned())]);
    let schema = Schema::new_with_metadata(
        vec![Field::new("n", DataType::Null, true).with_metadata(pair("field"))],
        pair("schema"),
    );
    let mut file = FileWriter::try_new(Vec::new(), &schema).unwrap();
    file.write_metadata("about", "file");
    let file = file.into_inner().unwrap();
    for source_kind in SOURCE_KINDS {
        let mut reader = source_kind.open(IpcReader::builder(), &file, &ctx, &out).unwrap();
        assert!(reader.next().is_none());
        assert_eq!((&*reader.schema(), reader.file_metadata()), (&schema, &pair("file")));
    }
    let batch = crate::bad_bytes::ForgedMessage {
        nodes: vec![(1, 1)],
        buffers: vec![],
        about: Some(("about", "batch")),
        ..Default::default()
    }
    .message();
    let mut reader = IpcReader::builder().schema(schema.into()).read(&batch[..], &ctx, &out).unwrap();
    reader.next().unwrap().unwrap();
    assert_eq!(reader.batch_metadata(), &pair("batch"));
}

fn a_schema_may_come_beside_the_bytes(device: &Device) {
    let ((ctx, out), batch) = (setup(device), dictionary_batch(&["a", "b"]));
    let stream = streamed(std::slice::from_ref(&batch), Default::default());
    let rest = &stream[8 + u32::from_le_bytes(stream[4..8].try_into().unwrap()) as usize..];
    let with = |schema, bytes| IpcReader::builder().schema(schema).read(bytes, &ctx, &out);
    for bytes in [rest, &stream] {
        assert_eq!(
            with(batch.schema(), bytes).unwrap().next().unwrap().unwrap().to_host(&ctx).unwrap(),
            batch
        );
    }
    assert_eq!(with(batch.schema(), &[]).unwrap().count(), 0);
    assert_fails(with(schema_of(vec![DataType::Int8]), &stream), ErrorKind::InvalidArgument, "other types");
    assert_fails(
        SourceKind::Reader.read(rest, &ctx, &out),
        ErrorKind::InvalidData,
        "do not start with a schema",
    );
}

fn streaming_holds_one_batch_on_the_host(device: &Device) {
    const BATCH: usize = 1 << 20;
    let (ctx, out) = setup(device);
    let batch =
        RecordBatch::try_from_iter([("n", Arc::new(Int8Array::from(vec![1; BATCH])) as ArrayRef)]).unwrap();
    // The staging pool grows once.
    DeviceRecordBatch::from_host(&batch, &ctx, &out).unwrap();
    for bytes in written(&vec![batch; 40], Default::default()) {
        for source_kind in [SourceKind::Reader, SourceKind::Seekable] {
            let read = || {
                assert_eq!(
                    source_kind
                        .open(IpcReader::builder(), &bytes, &ctx, &out)
                        .unwrap()
                        .map(Result::unwrap)
                        .count(),
                    40
                )
            };
            let growth = heap::growth(read);
            assert!(growth < 4 * BATCH, "{source_kind:?}: {growth}");
        }
    }
}

fn reading_keeps_the_contract(device: &Device) {
    let deltas = IpcWriteOptions::default().with_dictionary_handling(DictionaryHandling::Delta);
    let stream = streamed(&[dictionary_batch(&["a"]), dictionary_batch(&["a", "b"])], deltas);
    assert_resource_contract(device, |ctx, out| {
        IpcReader::builder().read(&stream[..], ctx, out)?.collect::<Result<Vec<_>, _>>()
    });
}

fn what_is_written_is_read_by_arrow(device: &Device) {
    let (ctx, out) = setup(device);
    let whole = Generator::new(2).batch(&schema_of(data_types()), 30);
    let (there, slices) = (DeviceRecordBatch::from_host(&whole, &ctx, &out).unwrap(), [(3, 9), (12, 18)]);
    let options = IpcWriteOptions::default().try_with_compression(Some(CompressionType::ZSTD)).unwrap();
    let writers = [
        IpcWriter::file(Vec::new(), whole.schema(), options.clone()),
        IpcWriter::stream(Vec::new(), whole.schema(), options),
    ];
    let [file, stream] = writers.map(Result::unwrap).map(|mut writer| {
        slices
            .iter()
            .for_each(|&(first, len)| writer.write(&there.slice(first, len).unwrap(), &ctx).unwrap());
        assert_fails(
            writer.write(&there.project(&[0]).unwrap(), &ctx),
            ErrorKind::InvalidArgument,
            "it has 1 columns",
        );
        writer.finish().unwrap()
    });
    let expected = slices.map(|(first, len)| whole.slice(first, len));
    assert!(FileReader::try_new(Cursor::new(file), None).unwrap().map(Result::unwrap).eq(expected.clone()));
    assert!(StreamReader::try_new(&stream[..], None).unwrap().map(Result::unwrap).eq(expected));

    let mut room = [0; 100];
    assert_fails(
        IpcWriter::stream(&mut room[..], whole.schema(), Default::default()),
        ErrorKind::Io,
        "cannot write",
    );
}

fn an_unchanged_dictionary_is_downloaded_once(device: &Device) {
    let (staging, long) = (Statistics::new(&PinnedPool::new(device)), "x".repeat(10_000));
    let ctx = ExecContext::builder(device).staging(&staging).build().unwrap();
    let [first, other] = [dictionary_batch(&[&long]), dictionary_batch(&["other"])]
        .map(|batch| DeviceRecordBatch::from_host(&batch, &ctx, ctx.temp()).unwrap());
    let (mut writer, before) = (
        IpcWriter::file(Vec::new(), first.schema(), Default::default()).unwrap(),
        staging.usage().total_bytes,
    );
    (0..10).for_each(|_| writer.write(&first, &ctx).unwrap());
    assert!(staging.usage().total_bytes - before < 11_000);
    assert_fails(writer.write(&other, &ctx), ErrorKind::InvalidArgument, "replacement");
}
