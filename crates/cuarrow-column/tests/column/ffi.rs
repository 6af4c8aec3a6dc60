//! The C Device Data Interface, against arrow-rs's C Data Interface and the structs as the specification gives them.

use std::ffi::c_void;
use std::time::Duration;
use std::{mem, ptr, slice, thread};

use arrow_array::ffi::{FFI_ArrowArray, from_ffi_and_data_type};
use cuarrow_column::WritableArray;
use cuarrow_column::ffi::import_to_host;
use cuarrow_column::ffi::{ArrowDeviceArray, ArrowDeviceArrayStream};
use cuarrow_harness::eventually;
use cuarrow_memory::{BufferMut, Error, MemoryKind, Stream};
use cuarrow_testing::Stall;

use crate::support::*;

device_tests![
    arrow_reads_what_is_exported: host,
    what_arrow_exports_is_uploaded,
    another_librarys_device_array_is_imported_where_it_lies,
    an_export_comes_back_on_its_resource,
    null_counts_are_exact_and_an_empty_list_has_an_offset,
    a_child_outlives_its_parent,
    the_consumer_and_the_importer_wait_for_the_writer: cuda,
    with_no_stream_an_export_is_ready_when_it_is_given,
    bad_contents_are_not_exported,
    memory_is_not_reused_while_the_consumer_reads,
    bad_structs_are_refused_and_released: host,
    a_stream_gives_its_batches_and_then_its_error,
    memory_that_was_lent_is_known_by_its_address,
];

/// `ArrowArray`.
#[repr(C)]
#[derive(Clone, Copy)]
struct RawArray {
    length: i64,
    null_count: i64,
    offset: i64,
    n_buffers: i64,
    n_children: i64,
    buffers: *mut *const c_void,
    children: *mut *mut RawArray,
    dictionary: *mut RawArray,
    release: Option<unsafe extern "C" fn(*mut RawArray)>,
    private_data: *mut c_void,
}

/// `ArrowDeviceArray`.
#[repr(C)]
struct RawDeviceArray {
    array: RawArray,
    device_id: i64,
    device_type: i32,
    sync_event: *mut c_void,
    reserved: [i64; 3],
}

fn raw(array: &mut ArrowDeviceArray) -> &mut RawDeviceArray {
    assert_eq!(size_of::<ArrowDeviceArray>(), size_of::<RawDeviceArray>());
    // SAFETY: both are C's struct.
    unsafe { &mut *ptr::from_mut(array).cast() }
}

/// The same array, as though another library had exported it.
fn disguised(mut array: ArrowDeviceArray) -> ArrowDeviceArray {
    unsafe extern "C" fn release(node: *mut RawArray) {
        // SAFETY: `disguise` boxed the original, which is released here.
        unsafe {
            let mut original = Box::from_raw((*node).private_data.cast::<RawArray>());
            original.release.unwrap()(&mut *original);
            (*node).release = None;
        }
    }
    fn disguise(node: &mut RawArray) {
        for index in 0..node.n_children as usize {
            // SAFETY: it has so many children.
            disguise(unsafe { &mut **node.children.add(index) });
        }
        // SAFETY: it is null or a node.
        unsafe { node.dictionary.as_mut() }.map(disguise);
        node.private_data = Box::into_raw(Box::new(*node)).cast();
        node.release = Some(release);
    }
    disguise(&mut raw(&mut array).array);
    array
}

fn import(
    array: ArrowDeviceArray,
    data_type: &DataType,
    ctx: &ExecContext,
) -> cuarrow_memory::Result<DeviceArray> {
    // SAFETY: each test passes the right type, or spoils only what is checked.
    unsafe { array.into_array(data_type, ctx) }
}

/// Arrays of every type, each with the bounds of a slice.
fn samples() -> impl Iterator<Item = (ArrayRef, usize, usize)> {
    let mut generator = Generator::new(3).null_share(0.3);
    let arrays = data_types().into_iter().map(move |data_type| generator.array(&data_type, 70));
    arrays.flat_map(|array| [(0, 70), (13, 40), (70, 0)].map(|(offset, len)| (array.clone(), offset, len)))
}

fn arrow_reads_what_is_exported(device: &Device) {
    let (ctx, out) = setup(device);
    // arrow-rs does not apply a sparse union's offset to its children.
    for (array, offset, len) in samples()
        .filter(|(array, offset, _)| *offset == 0 || !format!("{}", array.data_type()).contains("Sparse"))
    {
        let uploaded = DeviceArray::from_host(&array, &ctx, &out).unwrap().slice(offset, len).unwrap();
        let mut exported = ArrowDeviceArray::from_array(&uploaded, None, &ctx).unwrap();
        let RawDeviceArray { device_type: 1, device_id: -1, array: node, .. } = raw(&mut exported) else {
            panic!()
        };
        // SAFETY: it is an `ArrowArray` of this type in CPU memory.
        let read = unsafe {
            from_ffi_and_data_type(
                FFI_ArrowArray::from_raw(ptr::from_mut(node).cast()),
                array.data_type().clone(),
            )
        };
        assert_same(&make_array(read.unwrap()), &array.slice(offset, len));
    }
    assert_eq!(out.usage().current_bytes, 0);
}

fn what_arrow_exports_is_uploaded(device: &Device) {
    let (ctx, out) = setup(device);
    for (array, offset, len) in samples() {
        let exported = FFI_ArrowArray::new(&array.slice(offset, len).to_data());
        // SAFETY: it has this type.
        let read = unsafe { import_to_host(exported.into(), array.data_type()) }.unwrap();
        let uploaded = DeviceArray::from_host(&read, &ctx, &out).unwrap();
        assert_same(&uploaded.to_host(&ctx).unwrap(), &array.slice(offset, len));
    }
}

fn another_librarys_device_array_is_imported_where_it_lies(device: &Device) {
    let ((ctx, out), other) = (setup(device), ExecContext::new(device).unwrap());
    for (array, offset, len) in samples() {
        let uploaded = DeviceArray::from_host(&array, &ctx, &out).unwrap().slice(offset, len).unwrap();
        let exported = disguised(ArrowDeviceArray::from_array(&uploaded, None, &ctx).unwrap());
        let imported = import(exported, array.data_type(), &other).unwrap();
        for (ours, theirs) in
            imported.buffers().iter().zip(uploaded.buffers()).filter(|(ours, _)| !ours.is_empty())
        {
            assert_eq!((ours.address(), ours.resource()), (theirs.address(), None));
        }
        drop(uploaded);
        assert_same(&imported.to_host(&other).unwrap(), &array.slice(offset, len));
    }
    eventually("all are released", || out.usage().current_bytes == 0);
}

fn an_export_comes_back_on_its_resource(device: &Device) {
    let (ctx, out) = setup(device);
    let batch = Generator::new(1).batch(&schema_of(data_types()), 30);
    let uploaded = DeviceRecordBatch::from_host(&batch, &ctx, &out).unwrap();
    let mut exported = ArrowDeviceArray::from_batch(&uploaded, None, &ctx).unwrap();
    assert_eq!(exported.device().unwrap(), *device);
    let node = &mut raw(&mut exported).array;
    (node.offset, node.length) = (7, 9);
    // SAFETY: it is a slice of that batch.
    let imported = unsafe { exported.into_batch(batch.schema(), &ctx) }.unwrap();
    let made = out.usage().total_count;
    assert_eq!(imported.ensure_on(&ctx, &out).unwrap().to_host(&ctx).unwrap(), batch.slice(7, 9));
    assert_eq!(out.usage().total_count, made);
}

fn null_counts_are_exact_and_an_empty_list_has_an_offset(device: &Device) {
    let (ctx, out) = setup(device);
    let array = Generator::new(2).null_share(0.5).array(&DataType::Int8, 300);
    let uploaded = DeviceArray::from_host(&array, &ctx, &out).unwrap();
    for (offset, len) in [(0, 299), (3, 4), (9, 200), (64, 64)] {
        let mut exported =
            ArrowDeviceArray::from_array(&uploaded.slice(offset, len).unwrap(), None, &ctx).unwrap();
        assert_eq!(raw(&mut exported).array.null_count as usize, array.slice(offset, len).null_count());
    }

    let list = DataType::new_list(DataType::Int8, true);
    let empty = DeviceArray::try_new(list, 0, None, [Buffer::empty(device)], [uploaded]).unwrap();
    let mut exported = ArrowDeviceArray::from_array(&empty, None, &ctx).unwrap();
    ctx.synchronize().unwrap();
    // SAFETY: a list has two buffers, and the second has an offset, which the export keeps.
    let offsets = unsafe {
        let address = slice::from_raw_parts(raw(&mut exported).array.buffers, 2)[1].addr();
        assert_ne!(address, 0);
        Buffer::from_foreign(device, MemoryKind::Device, address, 4, None, exported)
    };
    assert_eq!(offsets.to_host(&ctx).unwrap(), [0; 4]);
}

fn a_child_outlives_its_parent(device: &Device) {
    let (ctx, out) = setup(device);
    let batch = record_batch!(("a", Int64, [1, 2]), ("b", Int16, [3, 4])).unwrap();
    let mut parent =
        ArrowDeviceArray::from_batch(&DeviceRecordBatch::from_host(&batch, &ctx, &out).unwrap(), None, &ctx)
            .unwrap();
    let (mut child, whole) = (ArrowDeviceArray::empty(), raw(&mut parent));
    // SAFETY: it has two children.
    mem::swap(&mut raw(&mut child).array, unsafe { &mut **whole.array.children.add(1) });
    (raw(&mut child).device_type, raw(&mut child).device_id) = (whole.device_type, whole.device_id);
    drop(parent);
    assert_eq!(out.usage().current_bytes, 4);
    assert_same(&import(child, &DataType::Int16, &ctx).unwrap().to_host(&ctx).unwrap(), batch.column(1));
    assert_eq!(out.usage().current_bytes, 0);
}

fn filled(byte: u8, ctx: &ExecContext, out: &Statistics) -> DeviceArray {
    let mut values = BufferMut::zeroed(4096, ctx, out).unwrap();
    values.fill(byte, ctx).unwrap();
    DeviceArray::try_new(DataType::UInt8, 4096, None, [values.freeze()], []).unwrap()
}

fn the_consumer_and_the_importer_wait_for_the_writer(device: &Device) {
    let ((ctx, out), consumer, importer) =
        (setup(device), Stream::new(device).unwrap(), ExecContext::new(device).unwrap());
    filled(0, &ctx, &out);
    let stall = Stall::new(ctx.stream()).unwrap();
    let mut exported = ArrowDeviceArray::from_array(&filled(7, &ctx, &out), Some(&consumer), &ctx).unwrap();
    assert!(!raw(&mut exported).sync_event.is_null());
    let imported = import(disguised(exported), &DataType::UInt8, &importer).unwrap();
    for stream in [&consumer, importer.stream()] {
        assert!(!stream.record().unwrap().is_complete().unwrap());
    }
    drop(stall);
    assert_eq!(imported.buffers()[0].to_host(&importer).unwrap(), [7; 4096]);
}

fn with_no_stream_an_export_is_ready_when_it_is_given(device: &Device) {
    let (ctx, out) = setup(device);
    filled(0, &ctx, &out);
    let stall = Stall::new(ctx.stream()).unwrap();
    let (sevens, written) = (filled(7, &ctx, &out), ctx.stream().record().unwrap());
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(Duration::from_millis(50));
            drop(stall);
        });
        ArrowDeviceArray::from_array(&sevens, None, &ctx).unwrap();
        assert!(written.is_complete().unwrap());
    });
}

fn bad_contents_are_not_exported(device: &Device) {
    let (ctx, out) = setup(device);
    let offsets: Vec<u8> = [0_i32, 1, 4096].iter().flat_map(|offset| offset.to_le_bytes()).collect();
    let buffers = [&offsets[..], b"abc"].map(|bytes| Buffer::from_host(bytes, &ctx, &out).unwrap());
    let words = DeviceArray::try_new(DataType::Utf8, 2, None, buffers, []).unwrap();
    assert_fails(ArrowDeviceArray::from_array(&words, None, &ctx), ErrorKind::InvalidData, "");
    let batch = DeviceRecordBatch::try_new(schema_of(vec![DataType::Utf8]), vec![words]).unwrap();
    assert_fails(ArrowDeviceArray::from_batch(&batch, None, &ctx), ErrorKind::InvalidData, "column \"c0\"");
}

fn memory_is_not_reused_while_the_consumer_reads(device: &Device) {
    let ((ctx, out), consumer) = (setup(device), ExecContext::new(device).unwrap());
    let (sevens, mut copy) =
        (filled(7, &ctx, &out), BufferMut::zeroed(4096, &consumer, consumer.temp()).unwrap());
    let (exported, address) = (
        ArrowDeviceArray::from_array(&sevens, Some(consumer.stream()), &ctx).unwrap(),
        sevens.buffers()[0].address(),
    );
    let stall = Stall::new(consumer.stream()).unwrap();
    // SAFETY: the consumer's stream has waited for the bytes, and the export keeps them until it has read them.
    let theirs = unsafe { Buffer::from_foreign(device, MemoryKind::Device, address, 4096, None, ()) };
    copy.copy_from(0, &theirs, &consumer).unwrap();
    drop((sevens, exported));
    let nines = filled(9, &ctx, &out);
    assert_eq!(nines.buffers()[0].address(), address);
    assert!(!ctx.stream().record().unwrap().is_complete().unwrap());
    drop(stall);
    assert_eq!(copy.freeze().to_host(&consumer).unwrap(), [7; 4096]);
}

fn bad_structs_are_refused_and_released(device: &Device) {
    let (ctx, out) = setup(device);
    type Spoil = fn(&mut RawDeviceArray);
    let cases: [(Spoil, _, _); 7] = [
        (|raw| raw.array.length = -1, ErrorKind::InvalidData, "its length is -1"),
        (|raw| raw.array.offset = i64::MAX, ErrorKind::InvalidData, "buffer 1 cannot have"),
        (|raw| raw.array.n_buffers = 2, ErrorKind::InvalidData, "cannot have 2 buffers"),
        (|raw| raw.array.buffers = ptr::null_mut(), ErrorKind::InvalidData, "a null list"),
        (|raw| raw.array.n_children = 1, ErrorKind::InvalidData, "cannot have 1 children"),
        (|raw| raw.array.null_count = 1, ErrorKind::InvalidData, "no validity bits"),
        (|raw| raw.device_type = 10, ErrorKind::Unsupported, "neither CPU nor CUDA"),
    ];
    for (spoil, kind, words) in cases {
        let array = DeviceArray::from_host(&StringArray::from(vec!["a", "bc"]), &ctx, &out).unwrap();
        let mut exported = disguised(ArrowDeviceArray::from_array(&array, None, &ctx).unwrap());
        spoil(raw(&mut exported));
        assert_fails(import(exported, &DataType::Utf8, &ctx), kind, words);
    }
    assert_fails(
        import(ArrowDeviceArray::empty(), &DataType::Utf8, &ctx),
        ErrorKind::InvalidArgument,
        "released",
    );
    eventually("all are released", || out.usage().current_bytes == 0);

    let not_text = FFI_ArrowArray::new(&BinaryArray::from_vec(vec![b"\xff"]).to_data());
    // SAFETY: the types have one layout, and contents are checked.
    assert_fails(unsafe { import_to_host(not_text.into(), &DataType::Utf8) }, ErrorKind::InvalidData, "UTF8");
}

fn a_stream_gives_its_batches_and_then_its_error(device: &Device) {
    let (ctx, out) = setup(device);
    let batch = record_batch!(("a", Int64, [1, 2]), ("b", Utf8, ["x", "y"])).unwrap();
    let uploaded = || DeviceRecordBatch::from_host(&batch, &ctx, &out);
    for (last, kind, words) in [
        (
            Err(Error::new(ErrorKind::Disconnected, "it has gone")),
            ErrorKind::Disconnected,
            "the stream failed: it has gone",
        ),
        (uploaded().unwrap().project(&[1]), ErrorKind::InvalidData, "it has 1 columns, where 2 are expected"),
    ] {
        let mut stream =
            ArrowDeviceArrayStream::from_batches(batch.schema(), [uploaded(), last, uploaded()], None, &ctx);
        assert_eq!(stream.schema().unwrap(), batch.schema());
        // SAFETY: that is the stream's schema.
        let first = unsafe { stream.next().unwrap().unwrap().into_batch(batch.schema(), &ctx) }.unwrap();
        assert_fails(stream.next().unwrap(), kind, words);
        assert!(stream.next().is_none());
        assert_eq!(first.to_host(&ctx).unwrap(), batch);
    }
    assert_eq!(ArrowDeviceArrayStream::from_batches(batch.schema(), [uploaded()], None, &ctx).count(), 1);
    assert_eq!(out.usage().current_bytes, 0);
}

fn memory_that_was_lent_is_known_by_its_address(device: &Device) {
    let (ctx, out) = setup(device);
    let lent = WritableArray::new(DataType::Int32, 100, &ctx, &out).unwrap();
    // SAFETY: the bytes are zeros once the event completes, and stay so. The loan, and then the buffer, keeps them.
    let inside = unsafe {
        Buffer::from_foreign(
            device,
            MemoryKind::Device,
            lent.values().address() + 8,
            392,
            ctx.stream().record().ok(),
            (),
        )
    };
    drop(lent);
    assert_eq!((inside.resource(), out.usage().current_bytes), (Some(&*out), 400));
    assert_eq!(inside.to_host(&ctx).unwrap(), [0; 392]);
    drop(inside);
    assert_eq!(out.usage().current_bytes, 0);
    assert_fails(WritableArray::new(DataType::Utf8, 1, &ctx, &out), ErrorKind::Unsupported, "not Utf8");
    assert_fails(
        WritableArray::new(DataType::Int64, usize::MAX, &ctx, &out),
        ErrorKind::OutOfMemory,
        "asked for",
    );
}
