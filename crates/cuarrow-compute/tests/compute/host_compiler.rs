//! Running kernels on the host device, through the system's C++ compiler.

use crate::support::*;

device_tests![
    a_missing_compiler_says_so: host,
    built_in_operations_need_no_compiler: host,
    what_needs_a_gpu_is_refused_by_name: host,
    mistakes_are_errors: host,
    the_cache_is_shared_by_processes: host,
    a_kernel_may_be_named_as_a_function_of_the_c_library,
];

fn double(device: &Device) -> Result<DeviceArray> {
    let ctx = ExecContext::new(device)?;
    function_of_x("2 * x", DataType::UInt8).apply(
        &[&upload(&UInt8Array::from(vec![1]), &ctx)],
        &ctx,
        ctx.temp(),
    )
}

fn a_missing_compiler_says_so(device: &Device) {
    let process = Peer::spawn_with(device, &[("CXX", "/no/such/c++")], |device, _| {
        assert_fails(double(device), ErrorKind::Unsupported, "needs a C++ compiler");
    });
    process.join();
}

fn built_in_operations_need_no_compiler(device: &Device) {
    let process = Peer::spawn_with(device, &[("CXX", "/no/such/c++")], |device, _| {
        let rig = Rig::new(device);
        let lengths = rig.upload_array(&Int8Array::from(vec![Some(2), None]));
        assert_eq!(offsets::<i32>(&lengths, &rig.ctx, &rig.out).unwrap().1, 2);
        assert!(validity([&lengths], &rig.ctx, &rig.out).unwrap().is_some());
        assert_eq!(inspect::compilations(), 0);
    });
    process.join();
}

fn run_with_no_arguments(kernel: &Kernel, device: &Device) -> Result<()> {
    // SAFETY: the tests' kernels touch no memory.
    unsafe { kernel.launch(&ExecContext::new(device)?).run(1, 1) }
}

fn what_needs_a_gpu_is_refused_by_name(device: &Device) {
    for (body, name) in [
        ("__syncthreads();", "`__syncthreads`, which needs a GPU"),
        ("__shared__ int tile[4];", "`__shared__`"),
        ("__shfl_sync(~0u, 1, 0);", "`__shfl_sync`"),
    ] {
        let kernel = Kernel::from_source("mine", format!("extern \"C\" __global__ void mine() {{ {body} }}"));
        assert_fails(run_with_no_arguments(&kernel, device), ErrorKind::Unsupported, name);
    }
    assert_fails(
        run_with_no_arguments(&Kernel::from_ptx("mine", ""), device),
        ErrorKind::Unsupported,
        "needs source",
    );
}

fn mistakes_are_errors(device: &Device) {
    for (source, cause) in [
        ("\n\nnonsense", "mine.cu:3"),
        ("#include <vector>", "vector"),
        ("extern \"C\" __global__ void mine(int a, int b) {}", "takes 2 arguments, and was given 0"),
    ] {
        let kernel = Kernel::from_source("mine", source);
        assert_fails(run_with_no_arguments(&kernel, device), ErrorKind::InvalidArgument, cause);
    }
}

fn the_cache_is_shared_by_processes(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    for compilations in ["1", "0"] {
        let cache = [("CUARROW_CACHE_DIR", folder.path().to_str().unwrap())];
        let mut process = Peer::spawn_with(device, &cache, |device, test| {
            let doubled = double(device).unwrap().to_host(&ExecContext::new(device).unwrap());
            assert_eq!(*doubled.unwrap(), UInt8Array::from(vec![2]));
            test.say(inspect::compilations());
        });
        process.expect(compilations);
        process.join();
    }
}

fn a_kernel_may_be_named_as_a_function_of_the_c_library(device: &Device) {
    let ctx = ExecContext::new(device).unwrap();
    let kernel = Kernel::from_source(
        "step",
        "extern \"C\" __global__ __noinline__ void step(char* out) { *out = 7; }",
    );
    let mut byte = BufferMut::zeroed(1, &ctx, ctx.temp()).unwrap();
    // SAFETY: the kernel writes one byte.
    unsafe { kernel.launch(&ctx).arg(&mut byte).run(1, 1) }.unwrap();
    assert_eq!(byte.freeze().to_host(&ctx).unwrap(), [7]);
}
