use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use arrow_ipc::reader::{FileReader, StreamReader};
use arrow_ipc::writer::StreamWriter;
use cuarrow::arrow::array::*;
use cuarrow::arrow::datatypes::{DataType, Field, Int8Type, Schema};
use cuarrow::arrow::util::display::{ArrayFormatter, FormatOptions};
use cuarrow::prelude::*;
use cuarrow_harness::eventually;
use cuarrow_testing::Generator;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::file::properties::WriterProperties;
use rustix::process::{Pid, Signal, kill_process};

use crate::support::*;

device_tests![
    tables_are_served_listed_put_and_removed,
    each_format_gets_the_same_rows_from_row_groups_with_their_own_dictionaries,
    a_failed_get_keeps_the_file_that_was_there: host,
    each_signal_cleans_up_and_mistakes_are_one_line: host,
    a_server_obeys_the_memory_variables,
    a_server_that_spills_loads_and_serves_more_than_its_limit,
    a_client_can_wait_for_a_server_that_is_starting: host,
    the_doctor_finds_what_works,
    help_and_completions_cover_every_command: host,
];

/// A server in a folder of its own, whose socket is `s`.
struct Served {
    child: Child,
    folder: tempfile::TempDir,
    device: Device,
}

impl Served {
    /// `prepare` writes files into the folder, and `arguments` name them.
    fn start(device: &Device, arguments: &[&str], prepare: impl FnOnce(&Path)) -> Self {
        let folder = tempfile::tempdir().unwrap();
        prepare(folder.path());
        let mut serve = cuarrow(device);
        serve.current_dir(&folder).args(["serve", "s"]).args(arguments).stdout(Stdio::piped());
        // If the tests run under `nohup`, the server would otherwise ignore hangups too.
        // SAFETY: the closure calls only `signal`, which is allowed between fork and exec.
        unsafe {
            serve.pre_exec(|| {
                libc::signal(libc::SIGHUP, libc::SIG_DFL);
                Ok(())
            });
        }
        let mut child = serve.spawn().unwrap();
        let line = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        assert!(line.starts_with("ready: ") && line.contains(&device.to_string()), "{line}");
        Self { child, folder, device: device.clone() }
    }

    fn command(&self, name: &str, arguments: &[&str]) -> Command {
        let mut command = cuarrow(&self.device);
        command.current_dir(&self.folder).env_remove("CUARROW_DEVICE").args([name, "s"]).args(arguments);
        command
    }

    fn names(&self) -> Vec<String> {
        let mut names: Vec<_> = fs::read_dir(&self.folder)
            .unwrap()
            .map(|entry| entry.unwrap().file_name().into_string().unwrap())
            .collect();
        names.sort();
        names
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn write_stream(path: &Path, batches: &[RecordBatch]) {
    let mut writer = StreamWriter::try_new(File::create(path).unwrap(), &batches[0].schema()).unwrap();
    batches.iter().for_each(|batch| writer.write(batch).unwrap());
    writer.finish().unwrap();
}

fn a_client_can_wait_for_a_server_that_is_starting(device: &Device) {
    let mut client = None;
    let _served = Served::start(device, &[], |folder| {
        let mut list = cuarrow(device);
        assert_fails_in_one_line(list.current_dir(folder).args(["ls", "s"]), "cannot connect");
        let waiting = client.insert(list.args(["--wait", "--json"]).stdout(Stdio::piped()).spawn().unwrap());
        thread::sleep(Duration::from_millis(300));
        assert_eq!(waiting.try_wait().unwrap(), None);
    });
    let output = client.unwrap().wait_with_output().unwrap();
    assert!(output.status.success() && output.stdout == b"[]\n", "{output:?}");
}

fn a_server_that_spills_loads_and_serves_more_than_its_limit(device: &Device) {
    // Each file has 12 MiB, in batches of 512 KiB.
    let batch = |index: i64| {
        let values = Int64Array::from_iter_values(index << 16..(index + 1) << 16);
        RecordBatch::try_from_iter([("n", Arc::new(values) as ArrayRef)]).unwrap()
    };
    let batches: Vec<_> = (0..24).map(batch).collect();
    let arguments = ["a.arrows", "b.parquet", "--limit", "8MiB", "--batch-rows", "65536"];
    let spilling = [&arguments[..], &["--spill", ".", "--host-limit", "2MiB"]].concat();
    let served = Served::start(device, &spilling, |folder| {
        write_stream(&folder.join("a.arrows"), &batches);
        let plain = WriterProperties::builder().set_dictionary_enabled(false).build();
        let file = File::create(folder.join("b.parquet")).unwrap();
        let mut writer = ArrowWriter::try_new(file, batches[0].schema(), Some(plain)).unwrap();
        batches.iter().for_each(|batch| writer.write(batch).unwrap());
        writer.close().unwrap();
    });
    output_of(&mut served.command("put", &["a.arrows", "--name", "c"]));
    let status = json_of(&mut served.command("ps", &[]));
    let bytes =
        ["device_bytes", "host_bytes", "file_bytes"].map(|tier| status["spill"][tier].as_u64().unwrap());
    assert!(bytes[0] <= 8 << 20 && bytes[1] == 2 << 20 && bytes.iter().sum::<u64>() == 36 << 20, "{status}");
    assert_eq!(status["spill"]["tables"][0]["file_batches"], 24);
    let shown = output_of(&mut served.command("ps", &[]));
    assert!(
        shown.contains("2 MiB on the host") && shown.contains("\na           0          0        24\n"),
        "{shown}"
    );
    assert_eq!(served.names(), ["a.arrows", "b.parquet", "s", "s.lock"]);
    for name in ["a", "b", "c"] {
        output_of(&mut served.command("get", &[name, "-o", "back.arrows"]));
        let back = StreamReader::try_new(File::open(served.folder.path().join("back.arrows")).unwrap(), None)
            .unwrap();
        assert!(back.map(Result::unwrap).eq(batches.iter().cloned()), "{name}");
    }

    let mistakes: [(&[&str], _); 3] = [
        (&[], "out of memory"),
        (&["--spill", "no\x1bwhere"], "cannot make a spill file in \"no\\u{1b}where\""),
        (&["--spill", ".", "--host-limit", "lots"], "--host-limit: \"lots\" is not an amount"),
    ];
    for (options, words) in mistakes {
        assert_fails_in_one_line(
            cuarrow(device).current_dir(&served.folder).args(["serve", "t"]).args(arguments).args(options),
            words,
        );
    }
}

fn tables_are_served_listed_put_and_removed(device: &Device) {
    let served = Served::start(device, &["flights.parquet", "--limit", "64MiB"], |folder| {
        fs::write(folder.join("flights.parquet"), include_bytes!("../../sample.parquet")).unwrap();
        write_stream(
            &folder.join("odd\x1b[2J.arrows"),
            &[record_batch!(("a\nb", Utf8, [Some("\x07"), None])).unwrap()],
        );
    });
    let rows =
        json_of(&mut served.command("get", &["flights", "--columns", "dest,dep_delay,time_hour", "-n", "2"]));
    assert_eq!(
        (&rows["rows"][0][0], &rows["columns"][1], rows["rows"].as_array().unwrap().len()),
        (&"IAH".into(), &"dep_delay".into(), 2)
    );
    let ticket = json_of(&mut served.command("put", &["odd\x1b[2J.arrows"]))["ticket"]
        .as_str()
        .unwrap()
        .parse::<Ticket>()
        .unwrap();
    assert_eq!(output_of(&mut served.command("get", &["odd\x1b[2J"])), "a\\nb\n\\u{7}\nnull\n");
    let listed = json_of(&mut served.command("ls", &[]));
    assert!(
        listed[0]["name"] == "flights"
            && listed[0]["rows"] == 27_004
            && listed[1]["ticket"] == ticket.to_string(),
        "{listed}"
    );

    let held: Vec<_> = ticket.read().label("trainer\r").open().unwrap().map(Result::unwrap).collect();
    output_of(&mut served.command("rm", &["flights"]));
    let status = || json_of(&mut served.command("ps", &[]));
    eventually("only the held table is live", || {
        status()["live_bytes"] == status()["leased_bytes"]
            && status()["readers"].as_array().unwrap().len() == 1
    });
    let reader = &status()["readers"][0];
    assert!(
        reader["pid"] == std::process::id()
            && reader["bytes_held"].as_u64() > Some(0)
            && reader["oldest_lease_seconds"].as_f64() > Some(0.0)
    );
    let text = output_of(&mut served.command("ps", &[])) + &output_of(&mut served.command("ls", &[]));
    assert!(
        text.contains("trainer\\r") && text.contains("odd\\u{1b}[2J") && !text.contains(['\r', '\x1b']),
        "{text}"
    );
    drop(held);
    assert_fails_in_one_line(&mut served.command("rm", &["flights"]), "there is no table \"flights\"");
}

fn coded(words: impl IntoIterator<Item = String>) -> RecordBatch {
    let words: Vec<_> = words.into_iter().collect();
    let column: DictionaryArray<Int8Type> = words.iter().map(String::as_str).collect();
    RecordBatch::try_from_iter([("code", Arc::new(column) as ArrayRef)]).unwrap()
}

fn as_text(batches: &[RecordBatch]) -> Vec<String> {
    let options = FormatOptions::new().with_null("<null>");
    let cells = |column: &ArrayRef| {
        let formatter = ArrayFormatter::try_new(column, &options).unwrap();
        (0..column.len()).map(|row| formatter.value(row).to_string()).collect::<Vec<_>>()
    };
    batches.iter().flat_map(RecordBatch::columns).flat_map(cells).collect()
}

fn each_format_gets_the_same_rows_from_row_groups_with_their_own_dictionaries(device: &Device) {
    let groups = [0, 50].map(|first| coded((0..8192).map(|row| (first + row % 70).to_string())));
    let keyed = |values| DataType::Dictionary(DataType::Int16.into(), Box::new(values));
    let deep = DataType::new_list(keyed(DataType::new_list(keyed(DataType::Utf8), true)), true);
    let schema = Arc::new(Schema::new(vec![
        Field::new("deep", deep, true),
        Field::new("n", keyed(DataType::Int8), true),
    ]));
    let nested = [1, 2].map(|seed| Generator::new(seed).batch(&schema, 30));
    let served = Served::start(device, &["groups.parquet", "nested.arrows"], |folder| {
        let properties = WriterProperties::builder().set_max_row_group_row_count(Some(8192)).build();
        let mut writer = ArrowWriter::try_new(
            File::create(folder.join("groups.parquet")).unwrap(),
            groups[0].schema(),
            Some(properties),
        )
        .unwrap();
        groups.iter().for_each(|batch| writer.write(batch).unwrap());
        writer.close().unwrap();
        write_stream(&folder.join("nested.arrows"), &nested);
    });
    let get = |name, file| {
        output_of(&mut served.command("get", &[name, "-o", file]));
        File::open(served.folder.path().join(file)).unwrap()
    };
    let from_file = |name| {
        FileReader::try_new(get(name, "out.arrow"), None).unwrap().map(Result::unwrap).collect::<Vec<_>>()
    };
    // Unifying may swap a null key for the key of a null, which `==` tells apart.
    assert_eq!(as_text(&from_file("nested")), as_text(&nested));
    assert!(from_file("groups") == groups);
    assert_eq!(from_file("groups")[0].column(0).as_any_dictionary().values().len(), 120);
    assert!(StreamReader::try_new(get("nested", "out.arrows"), None).unwrap().map(Result::unwrap).eq(nested));
    let read: Vec<_> = ParquetRecordBatchReaderBuilder::try_new(get("groups", "out.parquet"))
        .unwrap()
        .build()
        .unwrap()
        .map(Result::unwrap)
        .collect();
    // The reader gives 1,024 rows at a time.
    let expected = groups.iter().flat_map(|group| (0..8).map(|part| group.slice(1024 * part, 1024)));
    assert!(read.into_iter().eq(expected));
}

fn a_failed_get_keeps_the_file_that_was_there(device: &Device) {
    let served = Served::start(device, &["many.arrows"], |folder| {
        write_stream(
            &folder.join("many.arrows"),
            &[0, 100].map(|first| coded((first..first + 100).map(|word| word.to_string()))),
        );
        fs::write(folder.join("out.arrow"), "precious").unwrap();
    });
    let before = served.names();
    for (arguments, words) in [
        (
            &["many", "-o", "out.arrow"][..],
            "which an Arrow stream does not need: column \"code\": the dictionaries have 200",
        ),
        (&["many", "-o", "new.arrow"], "cannot write \"new.arrow\""),
        (&["none", "-o", "out.arrow"], "there is no table"),
        (&["many", "--columns", "x", "-o", "out.arrow"], "there is no column \"x\""),
        (&["many", "-o", "out.csv"], "must end in .arrow, .arrows or .parquet"),
        (&["many", "-o", "nowhere/out.arrows"], "No such file"),
    ] {
        assert_fails_in_one_line(&mut served.command("get", arguments), words);
    }
    assert_eq!(
        (served.names(), fs::read_to_string(served.folder.path().join("out.arrow")).unwrap()),
        (before, "precious".into())
    );
}

fn each_signal_cleans_up_and_mistakes_are_one_line(device: &Device) {
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let big =
            RecordBatch::try_from_iter([("n", Arc::new(Int8Array::from(vec![1; 5 << 20])) as ArrayRef)])
                .unwrap();
        let mut served = Served::start(device, &["--read-only"], |folder| {
            write_stream(&folder.join("big.arrows"), &[big])
        });
        assert_fails_in_one_line(&mut served.command("put", &["big.arrows"]), "does not let clients change");
        let serve = |arguments| served.command("serve", arguments);
        assert_fails_in_one_line(&mut serve(&["--device", "host"]), "another listener is there");
        assert_fails_in_one_line(
            &mut serve(&["--device", "host", "big.arrows", "--limit", "2MiB"]),
            "out of memory",
        );
        assert_fails_in_one_line(
            &mut serve(&["--device", "host", "a/x.arrow", "b/x.parquet"]),
            "both be the table \"x\"",
        );
        kill_process(Pid::from_child(&served.child), signal).unwrap();
        assert!(served.child.wait().unwrap().success());
        assert_eq!(served.names(), ["big.arrows"]);
        assert_fails_in_one_line(&mut served.command("ls", &[]), "cannot connect");
    }
}

fn a_server_obeys_the_memory_variables(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let big =
        RecordBatch::try_from_iter([("n", Arc::new(Int8Array::from(vec![1; 5 << 20])) as ArrayRef)]).unwrap();
    write_stream(&folder.path().join("big.arrows"), &[big]);
    let mut serve = cuarrow(device);
    serve.current_dir(&folder).args(["serve", "s", "big.arrows"]);
    serve.env("CUARROW_MEMORY_LIMIT", "4MiB").env("CUARROW_MEMORY_LOG", "log");
    assert_fails_in_one_line(&mut serve, "limit 4 MiB");

    let mut server = serve.args(["--limit", "16MiB"]).stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(server.stdout.take().unwrap()).lines().next();
    kill_process(Pid::from_child(&server), Signal::TERM).unwrap();
    assert!(server.wait().unwrap().success() && line.unwrap().unwrap().starts_with("ready"));
    let report = json_of(cuarrow(device).current_dir(&folder).args(["replay", "log"]));
    assert!(report["peak_live_bytes"].as_u64() >= Some(5 << 20), "{report}");
}

fn the_doctor_finds_what_works(device: &Device) {
    let is_gpu = device.cuda_ordinal().is_some();
    let mut command = cuarrow(device);
    if !is_gpu {
        command.env("CUDA_VISIBLE_DEVICES", "").env("CUARROW_NVRTC", "/no/such/library");
    }
    let report = json_of(command.arg("doctor"));
    let checks = report["checks"].as_array().unwrap();
    let works: Vec<_> = checks.iter().map(|check| check["works"] == true).collect();
    assert_eq!(works, [is_gpu, is_gpu, is_gpu, is_gpu, is_gpu, true, is_gpu], "{report}");
    assert!(checks.iter().all(|check| check["advice"].is_string() == (check["works"] == false)));
}

fn help_and_completions_cover_every_command(device: &Device) {
    let script = output_of(cuarrow(device).args(["completions", "bash"]));
    for name in ["demo", "serve", "ls", "ps", "put", "rm", "get", "doctor", "replay"] {
        let help = output_of(cuarrow(device).args([name, "--help"]));
        assert!(
            script.contains(&format!("cuarrow,{name})"))
                && help.contains("--json")
                && help.contains("--device"),
            "{name}"
        );
    }
}
