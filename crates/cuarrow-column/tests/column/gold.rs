//! Apache Arrow's integration files, which other implementations wrote.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use arrow_integration_test::ArrowJson;
use flate2::read::GzDecoder;

use crate::support::*;

device_tests![every_little_endian_file_equals_its_json, big_endian_files_are_refused_by_name];

fn files(is_big_endian: bool) -> Vec<PathBuf> {
    let root = Path::new(&std::env::var_os("ARROW_TEST_DATA").unwrap()).join("arrow-ipc-stream/integration");
    let folders = fs::read_dir(root).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
    let paths = folders.flat_map(|folder| fs::read_dir(folder).unwrap()).map(|entry| entry.unwrap().path());
    let paths = paths.filter(|path| {
        path.extension().is_some_and(|extension| extension == "arrow_file" || extension == "stream")
    });
    paths.filter(|path| path.to_string_lossy().contains("bigendian") == is_big_endian).collect()
}

fn every_little_endian_file_equals_its_json(device: &Device) {
    let ((ctx, out), files) = (setup(device), files(false));
    assert!(files.len() >= 74, "only {} files", files.len());
    for path in files {
        let mut json =
            io::read_to_string(GzDecoder::new(File::open(path.with_extension("json.gz")).unwrap())).unwrap();
        // This stream was written with the usual names for a map's fields, unlike its file and its JSON.
        if path.ends_with("generated_map_non_canonical.stream") {
            json = json.replace("\"some_", "\"");
        }
        let json: ArrowJson = serde_json::from_str(&json).unwrap();
        let (expected, bytes) = (json.get_record_batches().unwrap(), fs::read(&path).unwrap());
        for source_kind in SOURCE_KINDS.into_iter().filter(|&source_kind| {
            source_kind != SourceKind::Device || !path.to_string_lossy().contains("compression")
        }) {
            let found = source_kind
                .read(&bytes, &ctx, &out)
                .unwrap_or_else(|error| panic!("{path:?} {source_kind:?}: {error}"));
            assert_eq!(found.len(), expected.len(), "{path:?}");
            for (found, expected) in found.iter().zip(&expected) {
                assert!(
                    found.schema().fields() == expected.schema().fields()
                        && found.columns() == expected.columns(),
                    "{path:?}: {found:?} is not {expected:?}"
                );
            }
        }
        for (uploaded, batch) in
            DeviceRecordBatch::from_host_many(&expected, &ctx, &out).unwrap().iter().zip(&expected)
        {
            assert_eq!(&uploaded.to_host(&ctx).unwrap(), batch, "{path:?}");
        }
    }
}

fn big_endian_files_are_refused_by_name(device: &Device) {
    let ((ctx, out), files) = (setup(device), files(true));
    assert!(!files.is_empty());
    for (path, source_kind) in
        files.iter().flat_map(|path| SOURCE_KINDS.map(|source_kind| (path, source_kind)))
    {
        assert_fails(
            source_kind.read(&fs::read(path).unwrap(), &ctx, &out),
            ErrorKind::Unsupported,
            "big-endian",
        );
    }
}
