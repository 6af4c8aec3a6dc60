//! Users' own kernels: their arguments, their typed parameters, and their errors.

use cuarrow_testing::check_resource_contract;

use crate::support::*;

device_tests![
    views_read_strings_and_lists_at_their_offsets,
    bad_offsets_never_reach_a_kernel,
    a_view_checks_its_type,
    every_kind_of_number_arrives_although_the_stream_is_stalled: cuda,
    ptx_and_cubins_need_no_compiler: cuda,
    mistakes_are_errors_that_name_the_kernel: cuda,
    a_typed_kernel_gets_its_fields_and_constants,
    a_typed_kernel_with_another_signature_does_not_compile,
    two_structs_of_one_name_do_not_compile,
    a_typed_buffer_is_aligned_and_written_on_one_stream,
    a_misspelt_entry_lists_the_entries,
    the_contract_check_sees_a_validity_on_temp,
];

fn int64s(buffer: BufferMut, ctx: &ExecContext) -> Vec<i64> {
    buffer
        .freeze()
        .to_host(ctx)
        .unwrap()
        .as_chunks()
        .0
        .iter()
        .map(|&bytes| i64::from_ne_bytes(bytes))
        .collect()
}

fn sums(words: &DeviceArray, lists: &DeviceArray, ctx: &ExecContext) -> Vec<i64> {
    let (kernel, mut sums) =
        (Kernel::from_source("sums", SUMS), BufferMut::zeroed(8 * words.len(), ctx, ctx.temp()).unwrap());
    let launch = kernel
        .launch(ctx)
        .arg(Strings::<i32>::try_new(words).unwrap())
        .arg(Lists::<i64>::try_new(lists).unwrap());
    let launch = launch.arg(Values::<u8>::try_new(&lists.children()[0]).unwrap()).arg(&mut sums);
    // SAFETY: the arguments match, and both columns have a row for each sum.
    unsafe { launch.run_over(words.len()) }.unwrap();
    int64s(sums, ctx)
}

fn views_read_strings_and_lists_at_their_offsets(device: &Device) {
    let ctx = ExecContext::new(device).unwrap();
    for len in [0, 1, 33, 1000] {
        let (words, words_there) = generated(&DataType::Utf8, len, 0.2, &ctx);
        let (lists, lists_there) =
            generated(&DataType::new_large_list(DataType::UInt8, true), len, 0.2, &ctx);
        let expected =
            words.as_string::<i32>().iter().zip(lists.as_list::<i64>().iter()).map(|(word, list)| {
                let items: i64 = list?.as_primitive::<UInt8Type>().iter().flatten().map(i64::from).sum();
                Some(1000 * items + word?.bytes().map(i64::from).sum::<i64>())
            });
        assert_eq!(
            sums(&words_there, &lists_there, &ctx),
            expected.map(|sum| sum.unwrap_or(-1)).collect::<Vec<_>>()
        );
    }
}

fn bad_offsets_never_reach_a_kernel(device: &Device) {
    let ctx = ExecContext::new(device).unwrap();
    let buffer = |array: &dyn Array| upload(array, &ctx).buffers()[0].clone();
    let items = upload(&UInt8Array::from(vec![1, 2]), &ctx);
    let (narrow, wide) =
        (buffer(&Int32Array::from(vec![-5, 1, 50, 0])), buffer(&Int64Array::from(vec![-5, 1, 50, 0])));
    let words =
        DeviceArray::try_new(DataType::Binary, 3, None, [narrow, items.buffers()[0].clone()], []).unwrap();
    let lists =
        DeviceArray::try_new(DataType::new_large_list(DataType::UInt8, true), 3, None, [wide], [items])
            .unwrap();
    let kernel = Kernel::from_source("sums", SUMS);
    let launches = [
        kernel.launch(&ctx).arg(Strings::<i32>::try_new(&words).unwrap()),
        kernel.launch(&ctx).arg(Lists::<i64>::try_new(&lists).unwrap()),
    ];
    for launch in launches {
        // SAFETY: with no blocks, nothing is queued.
        assert_fails(unsafe { launch.run(0, 1) }, ErrorKind::InvalidData, "offset");
    }
}

fn a_view_checks_its_type(device: &Device) {
    let ctx = ExecContext::new(device).unwrap();
    let (dates, words) =
        (upload(&Date32Array::from(vec![1]), &ctx), upload(&StringArray::from(vec!["a"]), &ctx));
    Values::<i32>::try_new(&dates).unwrap();
    assert_fails(
        Values::<u32>::try_new(&dates),
        ErrorKind::InvalidArgument,
        "Date32 cannot be viewed as Values<u32>",
    );
    assert_fails(
        Values::<i32>::try_new(&words),
        ErrorKind::InvalidArgument,
        "Utf8 cannot be viewed as Values<i32>",
    );
    assert_fails(Strings::<i64>::try_new(&words), ErrorKind::InvalidArgument, "Strings<i64>");
    assert_fails(Lists::<i32>::try_new(&words), ErrorKind::InvalidArgument, "Lists<i32>");
}

fn every_kind_of_number_arrives_although_the_stream_is_stalled(device: &Device) {
    let source = r#"#include "cuarrow.cuh"
    using namespace cuarrow;
    extern "C" __global__ void echo(i8 a, f64 b, bool c, u16 d, f32 e, i32 f, u64 g, const u8* none, const i64* in, i64* out) {
      i64 all[] = {a, i64(b), c, d, i64(e), f, i64(g), none == nullptr, *in};
      extern __shared__ i64 shared[];
      shared[threadIdx.x] = all[threadIdx.x];
      out[threadIdx.x] = shared[threadIdx.x];
    }"#;
    let (kernel, [writer, ctx]) =
        (Kernel::from_source("echo", source), [(); 2].map(|()| ExecContext::new(device).unwrap()));
    let (mut input, mut output) = (
        BufferMut::zeroed(8, &writer, writer.temp()).unwrap(),
        BufferMut::zeroed(72, &ctx, ctx.temp()).unwrap(),
    );
    let mut echo = |a: i8, input: &BufferMut| {
        let launch = kernel
            .launch(&ctx)
            .arg(a)
            .arg(-2.0_f64)
            .arg(true)
            .arg(60_000_u16)
            .arg(5.0_f32)
            .arg(-6)
            .arg(1_usize << 40);
        // SAFETY: the arguments match, and each of nine threads writes one of nine values.
        unsafe { launch.arg(None::<&Buffer>).arg(input).arg(&mut output).shared_memory(72).run(1, 9) }
            .unwrap();
    };
    // Loading a module may wait for the whole device.
    echo(0, &input);
    let stall = Stall::new(writer.stream()).unwrap();
    input.fill(0xff, &writer).unwrap();
    echo(-1, &input);
    drop(input);
    assert!(!ctx.stream().record().unwrap().is_complete().unwrap());
    drop(stall);
    assert_eq!(int64s(output, &ctx), [-1, -2, 1, 60_000, 5, -6, 1 << 40, 1, -1]);
}

const PTX: &str = ".version 7.0\n.target sm_70\n.address_size 64
.visible .entry seven(.param .u64 out) {
  .reg .b64 %address, %value;
  ld.param.u64 %address, [out];
  mov.u64 %value, 7;
  st.u64 [%address], %value;
  ret;
}";

fn ptx_and_cubins_need_no_compiler(device: &Device) {
    let (file, gpu) =
        (tempfile::NamedTempFile::new().unwrap(), cuarrow_memory::cuda::GpuProperties::of(device).unwrap());
    let source =
        Kernel::from_source("seven", "extern \"C\" __global__ void seven(long long* out) { *out = 7; }");
    std::fs::write(&file, source.compile(gpu.architecture).unwrap()).unwrap();
    let mut process = Peer::spawn_with(device, &[("CUARROW_NVRTC", "/no/such/library")], |device, test| {
        let ctx = ExecContext::new(device).unwrap();
        // SAFETY: the cubin is as the compiler made it.
        for kernel in [Kernel::from_ptx("seven", PTX), unsafe {
            Kernel::from_cubin("seven", std::fs::read(test.hear()).unwrap())
        }] {
            let mut output = BufferMut::zeroed(8, &ctx, ctx.temp()).unwrap();
            // SAFETY: one thread writes one value.
            unsafe { kernel.launch(&ctx).arg(&mut output).run(1, 1) }.unwrap();
            assert_eq!(int64s(output, &ctx), [7]);
        }
    });
    process.say(file.path().display());
    process.join();
}

fn mistakes_are_errors_that_name_the_kernel(device: &Device) {
    let (ctx, host) = (ExecContext::new(device).unwrap(), ExecContext::new(&Device::host()).unwrap());
    let run = |kernel: Kernel, owner: &ExecContext, threads| {
        let mut output = BufferMut::zeroed(8, owner, owner.temp()).unwrap();
        // SAFETY: one thread writes one value, if it runs at all.
        unsafe { kernel.launch(&ctx).arg(&mut output).run(1, threads) }
    };
    assert_fails(
        run(Kernel::from_ptx("eight", PTX), &ctx, 1),
        ErrorKind::InvalidArgument,
        "kernel \"eight\": there is no `extern",
    );
    assert_fails(
        run(Kernel::from_ptx("seven", PTX.replace("mov.", "move.")), &ctx, 1),
        ErrorKind::Driver,
        "move",
    );
    assert_fails(
        run(Kernel::from_source("seven", "nonsense"), &ctx, 1),
        ErrorKind::InvalidArgument,
        "seven.cu(1)",
    );
    assert_fails(run(Kernel::from_ptx("seven", PTX), &ctx, 2000), ErrorKind::InvalidArgument, "not 2000");
    assert_fails(
        run(Kernel::from_ptx("seven", PTX), &host, 1),
        ErrorKind::DeviceMismatch,
        "argument 1: the buffer is on host",
    );
    run(Kernel::from_ptx("seven", PTX), &ctx, 1).and_then(|()| ctx.synchronize()).unwrap();
}

kernel_params! {
    struct Scale<'a> {
        given: Values<'a, i16>,
        is_negated: bool,
        factor: f32,
        scaled: Out<'a, i64>,
    }
    const BIAS: i64 = -7;
}

fn a_typed_kernel_gets_its_fields_and_constants(device: &Device) {
    let source = r#"#include <cstdint>
    extern "C" __global__ void scale(Scale p) {
      for (int64_t row = first_row(); row < p.given.len; row += row_step())
        p.scaled[row] = p.given.is_valid(row) ? std::int64_t(p.given[row] * (p.is_negated ? -p.factor : p.factor)) : BIAS;
    }"#;
    let (kernel, ctx) =
        (TypedKernel::<Scale>::from_source("scale", source), ExecContext::new(device).unwrap());
    let given = upload(&Int16Array::from(vec![Some(9), Some(2), None, Some(-4)]), &ctx).slice(1, 3).unwrap();
    let mut scaled = BufferMut::zeroed(24, &ctx, ctx.temp()).unwrap();
    let params = Scale {
        given: Values::try_new(&given).unwrap(),
        is_negated: true,
        factor: 2.5,
        scaled: (&mut scaled).into(),
    };
    // SAFETY: the kernel writes one value a row.
    unsafe { kernel.launch(&ctx, &params).run_over(3) }.unwrap();
    assert_eq!(int64s(scaled, &ctx), [-5, -7, 10]);
}

fn a_typed_kernel_with_another_signature_does_not_compile(device: &Device) {
    let ctx = ExecContext::new(device).unwrap();
    let given = upload(&Int16Array::from(vec![1]), &ctx);
    let params = Scale {
        given: Values::try_new(&given).unwrap(),
        is_negated: false,
        factor: 1.0,
        scaled: None.into(),
    };
    for (source, cause) in [
        ("extern \"C\" __global__ void scale(Scale p, int more) {}", "scale must take one Scale"),
        ("extern \"C\" __global__ void scale(Scale p) { p.scales[0] = 1; }", "scales"),
    ] {
        let kernel = TypedKernel::<Scale>::from_source("scale", source);
        // SAFETY: with no rows, nothing is queued.
        assert_fails(unsafe { kernel.launch(&ctx, &params).run_over(0) }, ErrorKind::InvalidArgument, cause);
    }
}

fn a_misspelt_entry_lists_the_entries(device: &Device) {
    let (ctx, kernel) = (ExecContext::new(device).unwrap(), Kernel::from_source("summs", SUMS));
    // SAFETY: with no rows, nothing is queued.
    assert_fails(unsafe { kernel.launch(&ctx).run_over(0) }, ErrorKind::InvalidArgument, "has [\"sums\"]");
}

fn the_contract_check_sees_a_validity_on_temp(device: &Device) {
    let source = r#"#include "cuarrow.cuh"
    using namespace cuarrow;
    extern "C" __global__ void lengths(Strings<i32> words, i64* lengths) {
      for (i64 row = first_row(); row < words.len; row += row_step()) lengths[row] = words[row].len;
    }"#;
    let (kernel, ctx) = (Kernel::from_source("lengths", source), ExecContext::new(device).unwrap());
    let (_, words) = generated(&DataType::Utf8, 40, 0.3, &ctx);
    let lengths = |ctx: &ExecContext, out: &Resource, for_validity: &Resource| {
        let mut lengths = BufferMut::zeroed(8 * words.len(), ctx, out)?;
        // SAFETY: the arguments match, and the kernel writes one value a row.
        unsafe {
            kernel.launch(ctx).arg(Strings::<i32>::try_new(&words)?).arg(&mut lengths).run_over(words.len())
        }?;
        let bits = validity([&words], ctx, for_validity)?;
        DeviceArray::try_new(DataType::Int64, words.len(), bits, [lengths.freeze()], [])
    };
    assert_resource_contract(device, |ctx, out| lengths(ctx, out, out));
    let failure =
        check_resource_contract(device, |ctx, out| lengths(ctx, out, ctx.temp())).unwrap().to_string();
    assert!(failure.contains("rule 3") && failure.contains("of the result lie on `ctx.temp()`"), "{failure}");
}

fn two_structs_of_one_name_do_not_compile(device: &Device) {
    mod other {
        cuarrow_compute::kernel_params! { pub struct Pair { pub first: f64 } }
    }
    kernel_params! {
        struct Pair { first: i64 }
        struct Both { whole: Pair, real: other::Pair }
    }
    let kernel = TypedKernel::<Both>::from_source("both", "extern \"C\" __global__ void both(Both) {}");
    let both = Both { whole: Pair { first: 1 }, real: other::Pair { first: 1.0 } };
    // SAFETY: the kernel does nothing.
    let launched = unsafe { kernel.launch(&ExecContext::new(device).unwrap(), &both).run(1, 1) };
    assert_fails(launched, ErrorKind::InvalidArgument, "two structs are named Pair");
}

fn a_typed_buffer_is_aligned_and_written_on_one_stream(device: &Device) {
    kernel_params! { struct Move<'a> { from: In<'a, i64>, to: Out<'a, i64> } }
    let kernel = TypedKernel::<Move>::from_source(
        "copy",
        "extern \"C\" __global__ void copy(Move p) { *p.to = *p.from; }",
    );
    // SAFETY: both buffers have a number.
    let run = |ctx: &ExecContext, params: &Move| unsafe { kernel.launch(ctx, params).run(1, 1) };
    let [ctx, other] = [(); 2].map(|()| ExecContext::new(device).unwrap());
    let from = Buffer::from_host(&[0; 16], &ctx, ctx.temp()).unwrap();
    let mut to = BufferMut::zeroed(8, &ctx, ctx.temp()).unwrap();

    let odd = from.slice(1, 8).unwrap();
    let misaligned = Move { from: (&odd).into(), to: (&mut to).into() };
    assert_fails(run(&ctx, &misaligned), ErrorKind::InvalidArgument, "not aligned for i64");
    let params = Move { from: (&from).into(), to: (&mut to).into() };
    run(&ctx, &params).unwrap();
    assert_fails(run(&other, &params), ErrorKind::InvalidArgument, "another stream");
}
