//! Which bytes move, and where they land.

use arrow_schema::UnionMode;
use cuarrow_column::parts::{Keep, Relocation};
use cuarrow_memory::PinnedPool;
use cuarrow_memory::diagnostics::queue_calls;
use cuarrow_testing::{HoldsBuffers, assert_resource_contract};

use crate::support::*;

device_tests![
    a_slice_uploads_only_what_it_needs,
    shuffled_views_upload_only_their_own_values,
    batches_upload_a_shared_dictionary_once,
    ensure_on_copies_just_the_buffers_that_are_elsewhere,
    ensure_on_copies_only_the_rows_of_a_slice,
    a_file_has_no_items_of_list_views_that_were_left_out,
    a_download_has_no_booleans_of_other_rows,
    a_copy_for_another_user_has_nothing_from_under_a_null,
    a_failed_upload_leaks_nothing,
    many_small_columns_are_uploaded_in_one_copy,
    pinned_memory_is_used_where_it_lies,
];

fn a_slice_uploads_only_what_it_needs(device: &Device) {
    let ((ctx, pool), mut generator) = (setup(device), Generator::new(2));
    let bytes_for = |array: &dyn Array| {
        let out = Statistics::new(&pool);
        DeviceArray::from_host(array, &ctx, &out).unwrap();
        out.usage().total_bytes
    };
    assert_eq!(bytes_for(&Int64Array::from_iter_values(0..1000).slice(501, 3)), 24);
    assert_eq!(bytes_for(&StringArray::from(vec!["abcde"; 1000]).slice(501, 3)), 4 * 4 + 15);
    // A list view's rows may point anywhere, and it moves all that lies between them.
    for data_type in data_types().iter().filter(|data_type| !data_type.to_string().contains("ListView")) {
        let bytes = bytes_for(&generator.array(data_type, 3000).slice(1501, 3));
        assert!(bytes < 2000, "{data_type}: {bytes} bytes");
    }
    let lists = ListArray::from_iter_primitive::<Int64Type, _, _>((0..1000).map(|row| Some([Some(row)])));
    assert_eq!(bytes_for(&ListViewArray::from(lists).slice(501, 3)), 12 + 12 + 24);
}

fn shuffled_views_upload_only_their_own_values(device: &Device) {
    let (ctx, out) = setup(device);
    let words = StringViewArray::from_iter_values((0..5000).map(|row| format!("{row:020}")));
    let picked =
        arrow_select::take::take(&words, &UInt32Array::from(vec![4999, 0, 300, 2500]), None).unwrap();
    assert_same(&DeviceArray::from_host(&picked, &ctx, &out).unwrap().to_host(&ctx).unwrap(), &picked);
    assert_eq!(out.usage().total_bytes, 4 * (16 + 20));
}

fn batches_upload_a_shared_dictionary_once(device: &Device) {
    let (ctx, out) = setup(device);
    let values = |from| Arc::new(Int64Array::from_iter_values(from..from + 100)) as ArrayRef;
    let (shared, equal, other) = (values(0), values(0), values(7));
    let batches = [&shared, &equal, &other, &shared].map(|values| {
        let column = DictionaryArray::new(Int8Array::from(vec![0, 99, 5]), values.clone());
        RecordBatch::try_from_iter([("code", Arc::new(column) as ArrayRef)]).unwrap()
    });
    let uploaded = DeviceRecordBatch::from_host_many(&batches, &ctx, &out).unwrap();
    assert_eq!(out.usage().total_bytes, 2 * 800 + 4 * 3);
    assert_eq!(uploaded.iter().map(|batch| batch.to_host(&ctx).unwrap()).collect::<Vec<_>>(), batches);
}

fn ensure_on_copies_just_the_buffers_that_are_elsewhere(device: &Device) {
    let (ctx, out) = setup(device);
    let batch = record_batch!(("a", Int32, [1, 2]), ("b", Int64, [3, 4]), ("c", Int64, [3, 4])).unwrap();
    let here = DeviceArray::from_host(batch.column(0), &ctx, &out).unwrap();
    let elsewhere = DeviceArray::from_host(batch.column(1), &ctx, ctx.temp()).unwrap();
    let mixed =
        DeviceRecordBatch::try_new(batch.schema(), vec![here.clone(), elsewhere.clone(), elsewhere]).unwrap();
    let settled = mixed.ensure_on(&ctx, &out).unwrap().ensure_on(&ctx, &out).unwrap();
    assert_eq!(out.usage().total_bytes, 8 + 16);
    assert_eq!(settled.columns()[0].buffers()[0].address(), here.buffers()[0].address());
    assert!(settled.columns().iter().all(|column| column.buffers()[0].resource() == Some(&out)));
    assert_eq!(settled.to_host(&ctx).unwrap(), batch);
}

fn ensure_on_copies_only_the_rows_of_a_slice(device: &Device) {
    let ((ctx, pool), mut generator) = (setup(device), Generator::new(2));
    for data_type in data_types() {
        let array = generator.array(&data_type, 3000);
        let slice = DeviceArray::from_host(&array, &ctx, ctx.temp()).unwrap().slice(1501, 3).unwrap();
        let out = Statistics::new(&pool);
        let copy = slice.ensure_on(&ctx, &out).unwrap();
        assert!(out.usage().peak_bytes < 2000, "{data_type}: {:?}", out.usage());
        assert_same(&copy.to_host(&ctx).unwrap(), &array.slice(1501, 3));
        assert_resource_contract(device, |ctx, out| slice.ensure_on(ctx, out));
    }
}

fn a_file_has_no_items_of_list_views_that_were_left_out(device: &Device) {
    let (ctx, out) = setup(device);
    let words = StringArray::from(vec!["public", "PRIVATE", "a public word that is long"]);
    for items in [Arc::new(StringViewArray::from(&words)) as ArrayRef, Arc::new(words)] {
        let item = Field::new("item", items.data_type().clone(), true);
        let lists = ListViewArray::new(item.into(), vec![2, 0].into(), vec![1, 1].into(), items, None);
        let batch = RecordBatch::try_from_iter([("words", Arc::new(lists) as ArrayRef)]).unwrap();
        let mut writer = IpcWriter::stream(Vec::new(), batch.schema(), IpcWriteOptions::default()).unwrap();
        writer.write(&DeviceRecordBatch::from_host(&batch, &ctx, &out).unwrap(), &ctx).unwrap();
        let bytes = writer.finish().unwrap();
        assert!(!bytes.windows(7).any(|window| window == b"PRIVATE"));
        assert_eq!(SourceKind::Bytes.read(&bytes, &ctx, &out).unwrap(), [batch]);
    }
}

fn a_download_has_no_booleans_of_other_rows(device: &Device) {
    let (ctx, out) = setup(device);
    let flags = DeviceArray::from_host(&BooleanArray::from(vec![true; 8]), &ctx, &out).unwrap();
    assert_eq!(flags.slice(0, 2).unwrap().to_host(&ctx).unwrap().to_data().buffers()[0].as_slice(), [0b11]);
}

fn a_copy_for_another_user_has_nothing_from_under_a_null(device: &Device) {
    use DataType::*;
    let ((ctx, out), mut generator) = (setup(device), Generator::new(5).null_share(0.4));
    let exact_copy = |array: &DeviceArray| Relocation::new(Keep::Nothing, &ctx, &out).array(array).unwrap();
    for data_type in data_types() {
        let array = generator.array(&data_type, 70);
        let slice = DeviceArray::from_host(&array, &ctx, &out).unwrap().slice(11, 50).unwrap();
        assert_same(&exact_copy(&slice).to_host(&ctx).unwrap(), &array.slice(11, 50));
    }

    let up = |array: &dyn Array| DeviceArray::from_host(array, &ctx, &out).unwrap();
    let bytes = |bytes: &[u8]| Buffer::from_host(bytes, &ctx, &out).unwrap();
    let ints = |ints: &[i32]| up(&Int32Array::from(ints.to_vec()));
    let of = |ints_of: &[i32]| ints(ints_of).buffers()[0].clone();
    let words = ["shown, and too long to inline", "SECRET, and too long to inline", "shown"];
    let numbers = [0, i64::from_le_bytes(*b"SECRET  "), 0];
    let leaves = [
        up(&StringArray::from(words.to_vec())),
        up(&StringViewArray::from(words.to_vec())),
        up(&Int64Array::from(numbers.to_vec())),
    ];
    for leaf in leaves {
        let item = Arc::new(Field::new("item", leaf.data_type().clone(), true));
        let union = |mode| Union([(4, item.clone())].into_iter().collect(), mode);
        let runs = RunEndEncoded(Field::new("ends", Int32, false).into(), item.clone());
        let make = |data_type, buffers: &[Buffer], children: &[&DeviceArray]| {
            DeviceArray::try_new(data_type, 3, None, buffers.to_vec(), children.iter().copied().cloned())
                .unwrap()
        };
        for array in [
            make(List(item.clone()), &[of(&[0, 1, 2, 3])], &[&leaf]),
            make(ListView(item.clone()), &[of(&[0, 1, 2]), of(&[1, 1, 1])], &[&leaf]),
            make(FixedSizeList(item.clone(), 1), &[], &[&leaf]),
            make(union(UnionMode::Sparse), &[bytes(&[4; 3])], &[&leaf]),
            make(union(UnionMode::Dense), &[bytes(&[4; 3]), of(&[0, 1, 2])], &[&leaf]),
            make(runs, &[], &[&ints(&[1, 2, 3]), &leaf]),
            leaf.clone(),
        ] {
            let fields = vec![Field::new("inner", array.data_type().clone(), true)];
            let masked =
                DeviceArray::try_new(Struct(fields.into()), 3, Some(bytes(&[0b101])), [], [array]).unwrap();
            let has_secret = |array: &DeviceArray| {
                let mut all = Vec::new();
                array.for_each_buffer(&mut |buffer| all.extend(buffer.to_host(&ctx).unwrap()));
                all.windows(6).any(|window| window == b"SECRET")
            };
            let copy = exact_copy(&masked);
            assert!(has_secret(&masked) && !has_secret(&copy), "{}", masked.data_type());
            assert_same(&copy.to_host(&ctx).unwrap(), &masked.to_host(&ctx).unwrap());
        }
    }
}

fn a_failed_upload_leaks_nothing(device: &Device) {
    let (ctx, pool) = (setup(device).0, Pool::builder(device).limit(4096).build().unwrap());
    let batch = record_batch!(("fits", Int8, vec![1; 1000]), ("does_not", Int64, vec![1; 1000])).unwrap();
    assert_fails(DeviceRecordBatch::from_host(&batch, &ctx, &pool), ErrorKind::OutOfMemory, "limit 4 KiB");
    assert_eq!(pool.report().live_bytes, 0);
}

fn many_small_columns_are_uploaded_in_one_copy(device: &Device) {
    let (ctx, out) = setup(device);
    let batch = Generator::new(1).null_share(0.0).batch(&schema_of(vec![DataType::Int64; 256]), 512);
    let before = queue_calls();
    let uploaded = DeviceRecordBatch::from_host(&batch, &ctx, &out).unwrap();
    assert!(queue_calls() - before < 10);
    assert_eq!((out.usage().total_count, uploaded.to_host(&ctx).unwrap()), (1, batch));
}

fn pinned_memory_is_used_where_it_lies(device: &Device) {
    let (staging, pinned) =
        (Statistics::new(&PinnedPool::new(device)), Statistics::new(&PinnedPool::new(device)));
    let (ctx, out) = (ExecContext::builder(device).staging(&staging).build().unwrap(), setup(device).1);
    let words = LargeStringArray::from_iter_values((0..300_000).map(|row| format!("{row:07}")));
    let batch = RecordBatch::try_from_iter([("word", Arc::new(words) as ArrayRef)]).unwrap();
    let uploaded = DeviceRecordBatch::from_host(&batch, &ctx, &out).unwrap();

    let staged = staging.usage().total_bytes;
    let landed = uploaded.to_host_pinned(&ctx, &pinned).unwrap();
    assert_eq!(
        (pinned.usage().current_bytes, staging.usage().total_bytes),
        (300_001 * 8 + 300_000 * 7, staged)
    );
    assert!(landed == batch);
    let again = DeviceRecordBatch::from_host(&landed, &ctx, &out).unwrap();
    assert_eq!(staging.usage().total_bytes == staged, device != &Device::host());
    drop(landed);
    assert!(pinned.usage().current_bytes == 0 && again.to_host(&ctx).unwrap() == batch);
    if device != &Device::host() {
        assert_fails(
            uploaded.columns()[0].to_host_pinned(&ctx, &out),
            ErrorKind::InvalidArgument,
            "needs pinned memory",
        );
    }
}
