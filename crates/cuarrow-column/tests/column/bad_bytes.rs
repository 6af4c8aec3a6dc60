//! Arrow IPC bytes that are damaged, or that lie.

use arrow_ipc as fb;
use flatbuffers::FlatBufferBuilder;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::heap;
use crate::support::*;

device_tests![
    a_file_cut_anywhere_is_an_error: host,
    a_message_that_lies_is_an_error_that_names_the_place,
    a_compressed_size_that_lies_is_an_error,
    other_formats_and_impossible_schemas_are_refused_by_name,
    a_footer_cannot_repeat_a_message: host,
    random_damage_never_panics: host,
];

/// A batch message. By default it holds one valid `Int32`.
pub struct ForgedMessage {
    pub rows: i64,
    pub nodes: Vec<(i64, i64)>,
    pub buffers: Vec<(i64, i64)>,
    pub body: Vec<u8>,
    pub body_len: Option<i64>,
    pub codec: Option<CompressionType>,
    pub version: MetadataVersion,
    pub about: Option<(&'static str, &'static str)>,
}

impl Default for ForgedMessage {
    fn default() -> Self {
        let (nodes, buffers) = (vec![(1, 0)], vec![(0, 0), (0, 4)]);
        Self {
            rows: 1,
            nodes,
            buffers,
            body: vec![0; 8],
            body_len: None,
            codec: None,
            version: MetadataVersion::V5,
            about: None,
        }
    }
}

impl ForgedMessage {
    pub fn message(&self) -> Vec<u8> {
        let builder = &mut FlatBufferBuilder::new();
        let nodes: Vec<_> = self.nodes.iter().map(|&(len, nulls)| fb::FieldNode::new(len, nulls)).collect();
        let buffers: Vec<_> =
            self.buffers.iter().map(|&(offset, len)| fb::Buffer::new(offset, len)).collect();
        let batch = fb::RecordBatchArgs {
            length: self.rows,
            nodes: Some(builder.create_vector(&nodes)),
            buffers: Some(builder.create_vector(&buffers)),
            compression: self.codec.map(|codec| {
                fb::BodyCompression::create(builder, &fb::BodyCompressionArgs { codec, ..Default::default() })
            }),
            variadicBufferCounts: Some(builder.create_vector(&[i64::MAX])),
        };
        let pair = fb::KeyValueArgs {
            key: self.about.map(|(key, _)| builder.create_string(key)),
            value: self.about.map(|(_, value)| builder.create_string(value)),
        };
        let pair = fb::KeyValue::create(builder, &pair);
        let message = fb::MessageArgs {
            version: self.version,
            header_type: fb::MessageHeader::RecordBatch,
            header: Some(fb::RecordBatch::create(builder, &batch).as_union_value()),
            bodyLength: self.body_len.unwrap_or(self.body.len() as i64),
            custom_metadata: Some(builder.create_vector(&[pair])),
        };
        let message = fb::Message::create(builder, &message);
        builder.finish(message, None);
        let metadata = builder.finished_data();
        [&[0xff; 4], &(metadata.len() as u32).to_le_bytes(), metadata, &self.body].concat()
    }
}

fn schema_message(data_type: DataType) -> Vec<u8> {
    StreamWriter::try_new(Vec::new(), &schema_of(vec![data_type])).unwrap().get_ref().clone()
}

/// Each way of reading must fail, having taken little memory on the host or the device.
#[track_caller]
fn assert_refused(device: &Device, source_kinds: &[SourceKind], bytes: &[u8], kind: ErrorKind, words: &str) {
    let (ctx, out) = setup(device);
    // The staging pool grows once.
    Buffer::from_host(&[0], &ctx, ctx.temp()).unwrap();
    for source_kind in source_kinds {
        let growth = heap::growth(|| assert_fails(source_kind.read(bytes, &ctx, &out), kind, words));
        assert!(
            growth < 1 << 20 && out.usage().peak_bytes < 1000 && out.usage().current_bytes == 0,
            "{words}: {growth}"
        );
    }
}

fn sample(options: IpcWriteOptions) -> [Vec<u8>; 2] {
    let keyed = DataType::Dictionary(DataType::Int8.into(), DataType::Utf8View.into());
    let batch =
        Generator::new(1).batch(&schema_of(vec![DataType::new_list(keyed, true), DataType::Utf8]), 40);
    written(&[batch.clone(), batch], options)
}

fn a_file_cut_anywhere_is_an_error(device: &Device) {
    let ((ctx, out), [stream, file]) =
        (setup(device), sample(IpcWriteOptions::try_new(8, false, MetadataVersion::V5).unwrap()));
    for source_kind in [SourceKind::Reader, SourceKind::Seekable] {
        (1..file.len()).for_each(|len| {
            assert_fails(source_kind.read(&file[..len], &ctx, &out), ErrorKind::InvalidData, "cut short")
        });
        // A stream may end after any of its four messages.
        assert_eq!(
            (0..stream.len()).filter(|&len| source_kind.read(&stream[..len], &ctx, &out).is_ok()).count(),
            4
        );
    }
}

fn a_message_that_lies_is_an_error_that_names_the_place(device: &Device) {
    use DataType::*;
    let valid = ForgedMessage::default;
    let keyed = Dictionary(Int32.into(), Utf8.into());
    for (data_type, forged, words) in [
        (
            Int32,
            ForgedMessage { buffers: vec![(0, 0), (8, 4)], ..valid() },
            "column \"c0\": buffer 1 has 4 bytes at offset 8, outside its 8-byte body",
        ),
        (Int32, ForgedMessage { buffers: vec![(0, 0), (-8, 4)], ..valid() }, "offset -8"),
        (
            Int32,
            ForgedMessage { buffers: vec![(0, 0), (i64::MAX, i64::MAX)], ..valid() },
            "outside its 8-byte body",
        ),
        (Int32, ForgedMessage { buffers: vec![(0, 0), (1, 4)], ..valid() }, "not aligned"),
        (Int32, ForgedMessage { buffers: vec![(0, 0)], ..valid() }, "too few buffers"),
        (Int32, ForgedMessage { nodes: vec![], ..valid() }, "too few nodes"),
        (Int32, ForgedMessage { nodes: vec![(1, 0); 2], ..valid() }, "more nodes or buffers"),
        (Int32, ForgedMessage { nodes: vec![(-1, 0)], ..valid() }, "its length is -1"),
        (Int32, ForgedMessage { nodes: vec![(i64::MAX, 0)], ..valid() }, "it has 4 bytes"),
        (Int32, ForgedMessage { nodes: vec![(1, 1)], ..valid() }, "validity bits: it has 0 bytes"),
        (Int32, ForgedMessage { rows: 2, ..valid() }, "it has 1 rows, but the batch has 2"),
        (Int32, ForgedMessage { body_len: Some(-8), ..valid() }, "its body's length is -8"),
        (
            Int32,
            ForgedMessage { body_len: Some(1 << 50), ..valid() },
            "cut short: its body should have 1,125,899,906,842,624 bytes",
        ),
        (Utf8, ForgedMessage { buffers: vec![(0, 0), (0, 8), (0, 8)], ..valid() }, "its buffers overlap"),
        (Utf8View, valid(), "too few buffers"),
        (keyed, valid(), "dictionary 0 has not been defined"),
    ] {
        let schema = schema_message(data_type);
        let bytes = [schema.clone(), forged.message()].concat();
        assert_refused(device, &SOURCE_KINDS, &bytes, ErrorKind::InvalidData, words);
        assert_refused(
            device,
            &SOURCE_KINDS[..1],
            &bytes,
            ErrorKind::InvalidData,
            &format!("the message at byte {}: ", schema.len()),
        );
    }
    for (len, words) in [(-2, "claims -2 bytes"), (i32::MAX, "up to 256 MiB"), (200 << 20, "cut short")] {
        assert_refused(
            device,
            &SOURCE_KINDS,
            &[[0xff; 4], len.to_le_bytes(), [0; 4]].concat(),
            ErrorKind::InvalidData,
            words,
        );
    }
}

fn a_compressed_size_that_lies_is_an_error(device: &Device) {
    let mut lz4 = lz4_flex::frame::FrameEncoder::new(Vec::new());
    std::io::Write::write_all(&mut lz4, &[7; 4]).unwrap();
    for (codec, compressed) in [
        (CompressionType::LZ4_FRAME, lz4.finish().unwrap()),
        (CompressionType::ZSTD, zstd::encode_all(&[7; 4][..], 1).unwrap()),
    ] {
        let stream = |claim: i64, compressed: &[u8]| {
            let body = [&claim.to_le_bytes(), compressed].concat();
            let forged = ForgedMessage {
                buffers: vec![(0, 0), (0, body.len() as i64)],
                body,
                codec: Some(codec),
                ..ForgedMessage::default()
            };
            [schema_message(DataType::Int32), forged.message()].concat()
        };
        let (ctx, out) = setup(device);
        assert_eq!(
            **SourceKind::Bytes.read(&stream(4, &compressed), &ctx, &out).unwrap()[0].column(0),
            Int32Array::from(vec![0x0707_0707])
        );
        // Arrow 0.17 named the codec elsewhere.
        let body = [&4_i64.to_le_bytes(), &compressed[..]].concat();
        let about = Some(("ARROW:experimental_compression", codec.variant_name().unwrap()));
        let old = ForgedMessage {
            buffers: vec![(0, 0), (0, body.len() as i64)],
            body,
            about,
            version: MetadataVersion::V4,
            ..ForgedMessage::default()
        };
        let old = SourceKind::Bytes
            .read(&[schema_message(DataType::Int32), old.message()].concat(), &ctx, &out)
            .unwrap();
        assert_eq!(**old[0].column(0), Int32Array::from(vec![0x0707_0707]));
        if codec == CompressionType::ZSTD {
            let sized = zstd::bulk::compress(&vec![0; 8 << 20], 1).unwrap();
            assert_refused(
                device,
                &SOURCE_KINDS[..3],
                &stream((8 << 20) + 1, &sized),
                ErrorKind::InvalidData,
                "and holds 8,388,608",
            );
        }
        for (bytes, kind, words) in [
            (
                stream(1 << 30, &compressed),
                ErrorKind::InvalidData,
                "buffer 1: it claims to hold 1,073,741,824 bytes, and holds 4",
            ),
            (stream(3, &compressed), ErrorKind::InvalidData, "it claims to hold 3 bytes, and holds "),
            (stream(-2, &compressed), ErrorKind::InvalidData, "claims to hold -2"),
            (stream(i64::MAX, &compressed), ErrorKind::OutOfMemory, "the batch has room for"),
            (stream(4, b"nonsense"), ErrorKind::InvalidData, "cannot be decompressed"),
        ] {
            assert_refused(device, &SOURCE_KINDS[..3], &bytes, kind, words);
        }
    }
}

fn other_formats_and_impossible_schemas_are_refused_by_name(device: &Device) {
    use DataType::*;
    use ErrorKind::{InvalidData, Unsupported};
    let nested = |depth| (1..depth).fold(Int8, |item, _| DataType::new_list(item, true));
    let old = ForgedMessage { version: MetadataVersion::V3, ..ForgedMessage::default() };
    for (bytes, kind, words) in [
        (b"FEA1\0\0\0\0".to_vec(), Unsupported, "Feather V1"),
        (b"PAR1".to_vec(), Unsupported, "Parquet"),
        (vec![], InvalidData, "do not start with a schema"),
        (old.message(), Unsupported, "V3"),
        (schema_message(DataType::new_fixed_size_list(Int8, -1, true)), InvalidData, "impossible"),
        (schema_message(Decimal128(200, 2)), InvalidData, "impossible"),
        (schema_message(nested(65)), Unsupported, "only 64 deep"),
        (schema_message(nested(200)), Unsupported, "only 64 deep"),
    ] {
        assert_refused(device, &SOURCE_KINDS, &bytes, kind, words);
    }
    let (ctx, out) = setup(device);
    assert_eq!(SourceKind::Bytes.read(&schema_message(nested(64)), &ctx, &out).unwrap(), []);
}

fn a_footer_cannot_repeat_a_message(device: &Device) {
    let ((ctx, out), schema) = (setup(device), schema_of(vec![DataType::Int32]));
    let builder = &mut FlatBufferBuilder::new();
    let footer = fb::FooterArgs {
        schema: Some(fb::convert::schema_to_fb_offset(builder, &schema)),
        recordBatches: Some(builder.create_vector(&[fb::Block::new(8, 0, 0); 100])),
        ..Default::default()
    };
    let footer = fb::Footer::create(builder, &footer);
    builder.finish(footer, None);
    let footer = builder.finished_data();
    let file = [
        b"ARROW1\0\0",
        &ForgedMessage::default().message()[..],
        footer,
        &(footer.len() as u32).to_le_bytes(),
        b"ARROW1",
    ]
    .concat();
    assert_fails(SourceKind::Bytes.read(&file, &ctx, &out), ErrorKind::InvalidData, "overlaps another");
}

fn random_damage_never_panics(device: &Device) {
    let ((ctx, out), mut random, mut refused) = (setup(device), SmallRng::seed_from_u64(1), 0);
    let compressed =
        IpcWriteOptions::default().try_with_compression(Some(CompressionType::LZ4_FRAME)).unwrap();
    for bytes in sample(IpcWriteOptions::try_new(8, false, MetadataVersion::V5).unwrap())
        .into_iter()
        .chain(sample(compressed))
    {
        for source_kind in SOURCE_KINDS.into_iter().cycle().take(600) {
            let mut damaged = bytes.clone();
            damaged[random.random_range(0..bytes.len())] = random.random();
            refused += usize::from(source_kind.read(&damaged, &ctx, &out).is_err());
        }
    }
    assert!(refused > 600 && out.usage().current_bytes == 0, "{refused}");
}
