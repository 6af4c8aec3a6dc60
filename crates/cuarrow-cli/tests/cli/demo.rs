use std::fs::{self, File};
use std::sync::Arc;

use arrow_ipc::writer::{FileWriter, IpcWriteOptions, StreamWriter};
use arrow_ipc::{CompressionType, MetadataVersion};
use cuarrow::arrow::datatypes::{DataType, Field, Schema};
use cuarrow_testing::Generator;
use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;

use crate::support::*;

device_tests![
    the_sample_is_shared_and_verified,
    each_format_is_read_whatever_its_name,
    every_codec_and_the_old_framing_are_read: host,
    an_unusable_device_is_one_line: host,
    an_unreadable_file_is_one_line: host,
];

fn the_sample_is_shared_and_verified(device: &Device) {
    let report = json_of(cuarrow(device).arg("demo"));
    assert_eq!(report["device"], device.to_string());
    assert_eq!(
        [&report["rows"], &report["columns"], &report["bytes_copied"], &report["live_bytes_after"]],
        [27_004, 19, 0, 0]
    );
    assert_eq!(report["verified"], true);
    let late = &report["late"];
    assert!(
        late["rows"] == 1821
            && late["contract_kept"] == true
            && late["out_bytes"].as_u64().unwrap() > 1821 * 15 * 8,
        "{late}"
    );
    // Fifteen of the columns have eight bytes a row.
    assert!(
        report["bytes_shared"].as_u64().unwrap() > 27_004 * 15 * 8
            && report["handover_us"].as_f64().unwrap() > 0.0
    );

    let text = output_of(cuarrow(device).env("CUARROW_DEVICE", "overridden").args([
        "demo",
        "--device",
        &device.to_string(),
    ]));
    assert!(
        text.contains("27,004 rows")
            && text.contains(device.name())
            && text.contains("1,821 flights")
            && text.lines().count() < 10,
        "{text}"
    );
}

fn each_format_is_read_whatever_its_name(device: &Device) {
    let fields = [DataType::Float64, DataType::Utf8View, DataType::new_list(DataType::Boolean, true)];
    let schema = Arc::new(Schema::new(
        fields.map(|data_type| Field::new(data_type.to_string(), data_type, true)).to_vec(),
    ));
    for count in [0, 3] {
        let folder = tempfile::tempdir().unwrap();
        let paths = ["file", "stream", "parquet"].map(|name| folder.path().join(name));
        let [file, stream, parquet] = paths.each_ref().map(|path| File::create(path).unwrap());
        let mut file = FileWriter::try_new(file, &schema).unwrap();
        let mut stream = StreamWriter::try_new(stream, &schema).unwrap();
        let mut parquet = ArrowWriter::try_new(parquet, schema.clone(), None).unwrap();
        for batch in (0..count).map(|seed| Generator::new(seed).batch(&schema, 100)) {
            file.write(&batch).and(stream.write(&batch)).unwrap();
            parquet.write(&batch).unwrap();
        }
        file.finish().and(stream.finish()).unwrap();
        parquet.close().unwrap();
        for path in paths {
            let report = json_of(cuarrow(device).arg("demo").arg(path));
            assert!(report["rows"] == 100 * count && report["verified"] == true, "{report}");
        }
    }
}

fn every_codec_and_the_old_framing_are_read(device: &Device) {
    let schema = Arc::new(Schema::new(vec![Field::new("word", DataType::Utf8, true)]));
    let (batch, mut files) = (Generator::new(1).batch(&schema, 100), Vec::new());
    for codec in ["SNAPPY", "GZIP(1)", "BROTLI(1)", "LZ4", "LZ4_RAW", "ZSTD(1)"] {
        let properties = WriterProperties::builder().set_compression(codec.parse().unwrap()).build();
        let mut parquet = ArrowWriter::try_new(Vec::new(), schema.clone(), Some(properties)).unwrap();
        files.push(parquet.write(&batch).and_then(|()| parquet.into_inner()).unwrap());
    }
    let feather = IpcWriteOptions::default().try_with_compression(Some(CompressionType::LZ4_FRAME)).unwrap();
    let mut file = FileWriter::try_new_with_options(Vec::new(), &schema, feather).unwrap();
    let old = IpcWriteOptions::try_new(8, true, MetadataVersion::V4).unwrap();
    let mut stream = StreamWriter::try_new_with_options(Vec::new(), &schema, old).unwrap();
    file.write(&batch).and(stream.write(&batch)).unwrap();
    files.extend([file.into_inner().unwrap(), stream.into_inner().unwrap()]);

    let file = tempfile::Builder::new().suffix(".csv").tempfile().unwrap();
    for contents in files {
        fs::write(&file, contents).unwrap();
        let report = json_of(cuarrow(device).arg("demo").arg(file.path()));
        assert!(report["rows"] == 100 && report["verified"] == true, "{report}");
    }
}

fn an_unusable_device_is_one_line(device: &Device) {
    let hidden = || {
        let mut command = cuarrow(device);
        command.env("CUDA_VISIBLE_DEVICES", "");
        command
    };
    assert_fails_in_one_line(hidden().args(["demo", "--device", "cuda:0"]), "cuarrow: cannot use cuda:0: ");
    assert_fails_in_one_line(hidden().env("CUARROW_DEVICE", "gpu").arg("demo"), "use auto, host or cuda:N");
    assert_eq!(json_of(hidden().args(["--device", "auto", "demo"]))["device"], "host");
}

fn an_unreadable_file_is_one_line(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let fails = |path: &std::path::Path, words| {
        assert_fails_in_one_line(cuarrow(device).arg("demo").arg(path), words)
    };
    fails(&folder.path().join("missing\nfile"), "missing\\nfile\": it cannot be opened: No such file");
    fails(folder.path(), "the folder has no data files");
    let sample = include_bytes!("../../sample.parquet");
    let mut damaged = sample.to_vec();
    damaged[4..4000].fill(0xff);
    let path = folder.path().join("table");
    for contents in [&b""[..], b"a,b\n1,2\n", b"ARROW1", &[0xff; 8], &sample[..1000], &damaged] {
        fs::write(&path, contents).unwrap();
        fails(&path, "cannot read");
    }
    for (contents, words) in [
        (
            &b"a,b\n1,2\n"[..],
            "the formats that can be read are Parquet, Arrow file, Feather V2 and Arrow stream",
        ),
        (b"FEA1\0\0\0\0", "it is Feather V1"),
        (b"ARROW1\0\0\xff\xff\xff\xff", "the file is cut short"),
    ] {
        fs::write(&path, contents).unwrap();
        fails(&path, words);
    }
}
