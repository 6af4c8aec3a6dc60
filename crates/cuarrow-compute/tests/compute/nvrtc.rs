//! Compiling, which needs no GPU.

use std::fs;

use crate::elementwise::{UPPER, WORDS};
use crate::support::*;

device_tests![
    every_kernel_compiles: host,
    the_kernels_of_aggregates_and_joins_compile: host,
    an_error_shows_the_compilers_message: host,
    the_cache_is_shared_by_processes_and_only_ever_costs_time: host,
    a_missing_compiler_says_how_to_get_it: host,
];

fn every_kernel_compiles(_: &Device) {
    let viewable = [
        DataType::Boolean,
        DataType::Int8,
        DataType::UInt16,
        DataType::Date32,
        DataType::UInt64,
        DataType::Float32,
        DataType::Float64,
    ];
    let sums = Kernel::from_source("sums", SUMS);
    for architecture in [75, 90, 120] {
        for (expr, schema) in crate::expressions::one_of_each() {
            for kernel in inspect::expression_kernels(&expr, &schema).unwrap() {
                kernel.compile(architecture).unwrap();
            }
        }
        for kernel in inspect::builtin_kernels().into_iter().chain([&sums]) {
            assert!(kernel.compile(architecture).unwrap().starts_with(b"\x7fELF"), "{kernel:?}");
        }
        for output in viewable.clone() {
            let inputs = [("row", output.clone()), ("values", DataType::Boolean)];
            try_function(&inputs, "values ? row : 0", output).unwrap().check(architecture).unwrap();
        }
        for (source, output) in [(UPPER, DataType::Utf8), (WORDS, DataType::new_list(DataType::Utf8, true))] {
            try_function(&[("s", DataType::Utf8View)], source, output).unwrap().check(architecture).unwrap();
        }
    }
}

fn the_kernels_of_aggregates_and_joins_compile(_: &Device) {
    use DataType::*;
    let types = [
        ("i64", Int64),
        ("u8", UInt8),
        ("flag", Boolean),
        ("f32", Float32),
        ("text", Utf8),
        ("category", Dictionary(Int8.into(), Utf8View.into())),
        ("money", Decimal128(15, 2)),
        ("huge", Decimal256(70, -1)),
        ("span", Interval(arrow_schema::IntervalUnit::MonthDayNano)),
        ("null", Null),
    ];
    let schema = arrow_schema::Schema::new(types.map(|(name, own)| Field::new(name, own, true)).to_vec());
    let exact =
        vec![col("i64").sum(), col("money").sum(), col("huge").mean(), col("flag").sum(), count_rows()];
    let floats = vec![col("f32").mean(), col("money").std(1), col("f32").min(), col("flag").all()];
    let extremes = vec![col("category").max(), col("money").min(), col("u8").max(), col("text").count()];
    let queries = [
        (vec![col("i64").sum()], &["i64"][..], 75),
        (exact, &["u8", "flag", "null"], 90),
        (floats, &[], 120),
        (extremes, &["text", "span", "f32"], 90),
        (vec![], &["f32", "u8"], 90),
    ];
    for (aggregates, by, architecture) in queries {
        let named: Vec<_> = aggregates.iter().map(|aggregate| ("result", aggregate)).collect();
        let predicate = (col("i64") + lit(1)).gt(lit(0));
        for kernel in inspect::aggregate_kernels(&schema, &named, by, Some(&predicate)).unwrap() {
            assert!(kernel.compile(architecture).unwrap().starts_with(b"\x7fELF"), "{kernel:?}");
        }
    }
}

fn an_error_shows_the_compilers_message(_: &Device) {
    let misspelt = function_of_x("x +\n  sqroot(x)", DataType::Float64).check(90);
    assert_fails(
        misspelt,
        ErrorKind::InvalidArgument,
        "expression(2): error: identifier \"sqroot\" is undefined",
    );
    assert_fails(
        function_of_x("", DataType::Int8).check(90),
        ErrorKind::InvalidArgument,
        "expected an expression",
    );
    let compile = |source: &str| Kernel::from_source("mine", source).compile(90);
    assert_fails(compile("\n\nnonsense"), ErrorKind::InvalidArgument, "mine.cu(3): error");
    assert_fails(compile("\0"), ErrorKind::InvalidArgument, "kernel \"mine\": its text has a NUL");
    assert_fails(compile(SUMS), ErrorKind::InvalidArgument, "has [\"sums\"]");
    let nearby = tempfile::NamedTempFile::new_in(".").unwrap();
    let include = format!("#include {:?}", nearby.path().file_name().unwrap());
    assert_fails(compile(&include), ErrorKind::InvalidArgument, "open source file");
    for (architecture, cause) in [(999, "no NVRTC for sm_999 "), (61, "compute capability 7.0")] {
        assert_fails(Kernel::from_source("sums", SUMS).compile(architecture), ErrorKind::Unsupported, cause);
    }
    assert_fails(Kernel::from_ptx("ptx", "").compile(90), ErrorKind::InvalidArgument, "compiled already");
}

fn the_cache_is_shared_by_processes_and_only_ever_costs_time(device: &Device) {
    let start = |folder: &str| {
        Peer::spawn_with(device, &[("CUARROW_CACHE_DIR", folder)], |_, test| {
            let variants = [(SUMS.to_owned(), 90), (SUMS.to_owned(), 80), (SUMS.replace("1000", "1001"), 90)];
            let cubins = variants.map(|(source, architecture)| {
                Kernel::from_source("sums", source).compile(architecture).unwrap()
            });
            assert!(
                cubins[0] != cubins[1]
                    && cubins[0] != cubins[2]
                    && cubins.iter().all(|cubin| cubin.starts_with(b"\x7fELF"))
            );
            test.say(inspect::compilations());
        })
    };
    let folder = tempfile::tempdir().unwrap();
    let cache = folder.path().to_str().unwrap();
    [start(cache), start(cache), start(cache)].into_iter().for_each(Peer::join);
    let entries: Vec<_> = fs::read_dir(cache).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert_eq!(entries.len(), 3);
    start(cache).expect("0");
    fs::write(&entries[0], "damaged").unwrap();
    start(cache).expect("1");
    start(cache).expect("0");
    // Not even root can make a folder inside a file.
    start(entries[0].join("cache").to_str().unwrap()).expect("3");
    start("").expect("3");
}

fn a_missing_compiler_says_how_to_get_it(device: &Device) {
    for library in ["/no/such/libnvrtc.so", "libc.so.6"] {
        let process = Peer::spawn_with(device, &[("CUARROW_NVRTC", library)], |_, _| {
            for (architecture, advice) in [(90, "pip install nvidia-cuda-nvrtc`"), (70, "nvrtc-cu12`")] {
                let compiled = Kernel::from_source("sums", SUMS).compile(architecture);
                assert_fails(compiled, ErrorKind::Unsupported, advice);
            }
        });
        process.join();
    }
}
