use std::fs;

use cuarrow::memory::{BufferMut, ExecContext, Logging, Pool, Statistics};

use crate::support::*;

device_tests![
    our_own_log_replays_on_every_resource,
    a_log_that_rmm_wrote_replays,
    older_and_partial_logs_are_read: host,
    running_out_names_the_line_and_still_draws_the_plot,
    a_log_that_another_tool_saved_gives_the_same_figures,
    a_plot_never_replaces_its_log,
    an_empty_device_variable_means_auto,
    a_bad_log_or_option_is_one_line: host,
];

const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream\n";

fn log_of(contents: impl AsRef<[u8]>) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, contents).unwrap();
    file
}

fn our_own_log_replays_on_every_resource(device: &Device) {
    let (log, pool) = (log_of(""), Pool::new(device).unwrap());
    let out = Statistics::new(&Logging::to_file(&pool, &log).unwrap());
    let contexts = [(); 2].map(|()| ExecContext::new(device).unwrap());
    let mut blocks = [const { None }; 7];
    for step in 0..100 {
        let mut block = BufferMut::zeroed(step * step * 100 + 1, &contexts[step % 2], &out).unwrap();
        block.fill(1, &contexts[step % 3 % 2]).unwrap();
        blocks[step % 7] = Some(block);
    }
    let usage = out.usage();
    for resource in
        ["pool", "driver-pool", "direct", "managed", "pinned", "arena", "arena-best-fit", "arena-bump"]
    {
        let report = json_of(cuarrow(device).arg("replay").arg(log.path()).args([
            "--resource",
            resource,
            "--limit",
            "64MiB",
        ]));
        let figures = ["allocations", "frees", "streams", "skipped", "peak_live_bytes", "live_bytes_after"]
            .map(|field| &report[field]);
        assert_eq!(figures, [100, 93, 2, 0, usage.peak_bytes, usage.current_bytes], "{report}");
        assert!(
            report["peak_reserved_bytes"].as_u64() >= report["peak_live_bytes"].as_u64()
                && report["time_us"].as_f64() > Some(0.0)
        );
    }
    let text = output_of(cuarrow(device).arg("replay").arg(log.path()));
    assert!(text.contains(&format!("pool on {device}")) && text.contains("peak held   32 MiB"), "{text}");
}

fn a_log_that_rmm_wrote_replays(device: &Device) {
    let log = log_of(include_bytes!("../../../../testdata/rmm-log.csv"));
    let report = json_of(cuarrow(device).arg("replay").arg(log.path()));
    let fields = ["allocations", "frees", "skipped", "streams", "peak_live_bytes", "live_bytes_after"];
    assert_eq!(fields.map(|field| &report[field]), [3, 2, 1, 2, (3 << 20) + 1000, 40]);
}

fn older_and_partial_logs_are_read(device: &Device) {
    let lines = "7,23:59:59:900000,free,0x99,8,0\r\n7,23:59:59:999000,allocate,0x10,5000,0\r\n\r\n8,00:00:01:900000,free,0x10,5000,(nil)";
    let (log, plot) = (log_of(format!("{HEADER}{lines}")), log_of(""));
    let report = json_of(cuarrow(device).arg("replay").arg(log.path()).arg("--plot").arg(plot.path()));
    assert_eq!(
        ["allocations", "frees", "skipped", "streams", "peak_live_bytes"].map(|field| &report[field]),
        [1, 1, 1, 1, 5000]
    );
    // The time axis crosses midnight, and ends two seconds on.
    let svg = fs::read_to_string(&plot).unwrap();
    assert!(svg.contains("\n2000.0\n") && !svg.contains("\n2200.0\n"), "{svg}");
    let empty = log_of(HEADER);
    assert_eq!(
        json_of(cuarrow(device).arg("replay").arg(empty.path()).arg("--plot").arg(plot.path()))["allocations"],
        0
    );
}

fn running_out_names_the_line_and_still_draws_the_plot(device: &Device) {
    let log = log_of(format!(
        "{HEADER}1,10:00:00.000000,allocate,0x1,3000000,0x5\n1,10:00:00.000500,allocate,0x2,3000000,0x5\n"
    ));
    let plot = log_of("");
    let mut command = cuarrow(device);
    assert_fails_in_one_line(
        command.arg("replay").arg(log.path()).args(["--limit", "4MiB", "--plot"]).arg(plot.path()),
        "line 3: out of memory",
    );
    let svg = fs::read_to_string(&plot).unwrap();
    assert!(
        svg.starts_with("<svg")
            && svg.trim_end().ends_with("</svg>")
            && svg.contains("\nlive\n")
            && svg.contains("\nreserved\n")
    );
}

fn a_log_that_another_tool_saved_gives_the_same_figures(device: &Device) {
    let clean =
        format!("{HEADER}1,05:36:41.840000,allocate,0x100,1000,0\n1,05:36:42.000000,free,0x100,1000,0\n");
    let each_line =
        |change: fn(&str) -> String| clean.lines().map(|line| change(line) + "\r\n").collect::<String>();
    for saved in [
        format!("\u{feff}{clean}"),
        each_line(|line| format!("\"{}\"", line.replace(',', "\",\""))),
        // pandas adds a column for its index.
        each_line(|line| format!("7,{line}")),
        clean.replace(".840000", ".84").replace(".000000", ""),
    ] {
        let report = json_of(cuarrow(device).arg("replay").arg(log_of(&saved).path()));
        assert_eq!(
            ["allocations", "frees", "peak_live_bytes"].map(|field| &report[field]),
            [1, 1, 1000],
            "{saved}"
        );
    }
}

fn a_plot_never_replaces_its_log(device: &Device) {
    let (log, folder) = (log_of(HEADER), tempfile::tempdir().unwrap());
    let link = folder.path().join("plot.svg");
    std::os::unix::fs::symlink(&log, &link).unwrap();
    for plot in [log.path(), &link] {
        assert_fails_in_one_line(
            cuarrow(device).arg("replay").arg(log.path()).arg("--plot").arg(plot),
            "the log",
        );
    }
    assert_eq!(fs::read_to_string(log).unwrap(), HEADER);
}

fn an_empty_device_variable_means_auto(device: &Device) {
    let (log, mut command) = (log_of(HEADER), cuarrow(device));
    if device == &Device::host() {
        command.env("CUDA_VISIBLE_DEVICES", "");
    }
    let text = output_of(command.env("CUARROW_DEVICE", "").arg("replay").arg(log.path()));
    assert!(text.contains(&format!("pool on {device}")), "{text}");
}

fn a_bad_log_or_option_is_one_line(device: &Device) {
    let good = "1,10:00:00.000000,allocate,0x1,30,0x5\n";
    for (contents, words) in [
        (String::new(), "line 1: a log is UTF-8 CSV with commas, and starts with Thread,Time"),
        (format!("{HEADER}1,2,3\n"), "line 2: it has 3 fields"),
        (format!("{HEADER}{good}{good}"), "line 3: 0x1 is allocated while it is live"),
        (format!("{HEADER}{}", good.replace("10:", "25:")), "is not a time of day"),
        (format!("{HEADER}{}", good.replace("allocate", "grow")), "\"grow\" is not an action"),
        (format!("{HEADER}{}", good.replace(",30,", ",-3,")), "\"-3\" is not a size"),
        (
            format!("{HEADER}{}", good.replace(",30,", ",18446744073709551615,")),
            "more than any address space",
        ),
        (format!("{HEADER}{}", "x".repeat(100_000)), "line 2: it is too long"),
    ] {
        assert_fails_in_one_line(cuarrow(device).arg("replay").arg(log_of(contents).path()), words);
    }
    let log = log_of(format!("{HEADER}{good}"));
    for (options, words) in [
        (["--resource", "heap"], "use pool, driver-pool"),
        (["--resource", "arena"], "needs a limit"),
        (["--limit", "lots"], "not an amount of memory"),
        (["--plot", "/no/such/plot.svg"], "cannot write \"/no/such/plot.svg\""),
    ] {
        assert_fails_in_one_line(cuarrow(device).arg("replay").arg(log.path()).args(options), words);
    }
    assert_fails_in_one_line(cuarrow(device).args(["replay", "/no/such/log.csv"]), "No such file");
}
