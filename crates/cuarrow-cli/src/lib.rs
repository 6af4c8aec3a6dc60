//! The `cuarrow` command. It is a library so that the Python package can have the command too.

#![deny(unsafe_code)]

mod client;
mod demo;
pub mod display;
mod doctor;
mod files;
mod get;
mod grid;
mod replay;
mod second_process;
mod serve;

use std::ffi::OsString;
use std::io::{self, Write};
use std::{iter, panic, thread};

use clap::{CommandFactory, Parser, Subcommand};
use cuarrow::Result;
use cuarrow::memory::{Device, IoContext};
use cuarrow_base::printable;

/// Apache Arrow tables in GPU memory, shared between processes without a copy.
#[derive(Parser)]
#[command(name = "cuarrow", version)]
struct Arguments {
    /// Where to put the data. `auto` is cuda:0 if that works, and otherwise the host. A server's clients use its device
    #[arg(
        long,
        global = true,
        env = "CUARROW_DEVICE",
        default_value = "auto",
        value_name = "auto|host|cuda:N"
    )]
    device: String,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Put a table on the device and hand it to a second process, which checks every value
    Demo(demo::Options),
    /// Load files onto the device, and offer them as tables until interrupted
    Serve(serve::Options),
    /// List a server's tables
    Ls(client::ServerOptions),
    /// Show a server's memory, and who holds it
    Ps(client::ServerOptions),
    /// Give a server a file, in server of any table of that name
    Put(client::PutOptions),
    /// Remove a table from a server
    Rm(client::RemoveOptions),
    /// Print a table's first rows, or write it to a file
    Get(get::Options),
    /// Try each thing that cuarrow needs of this machine, and say what to do about any that fails
    Doctor(doctor::Options),
    /// Print a completion script for a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Run a log of allocations, cuarrow's or RMM's, against a resource
    Replay(replay::Options),
    #[command(name = demo::reader::COMMAND, hide = true)]
    DemoReader(demo::reader::Options),
    #[command(name = doctor::probe::COMMAND, hide = true)]
    DoctorProbe(doctor::probe::Options),
}

/// Runs the command with the `arguments` that follow its name, and returns its exit code.
///
/// The command sets the process's panic hook and may handle its signals, so call this once and then exit.
///
/// `demo` and `doctor` start the command again. If the running executable is not the command, as under Python, `launcher` is
/// the program that starts it, followed by that program's own arguments.
pub fn main(arguments: impl IntoIterator<Item = OsString>, launcher: Option<Vec<OsString>>) -> u8 {
    second_process::set_launcher(launcher.unwrap_or_default());
    // The Parquet decoder panics on some damaged files. That is caught, and reported as an error.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        if thread::current().name() != Some("cuarrow-parquet") {
            report(info);
        }
    }));
    let code = match Arguments::try_parse_from(iter::once("cuarrow".into()).chain(arguments)).map(run) {
        Ok(Ok(())) => 0,
        Ok(Err(error)) => {
            let _ = writeln!(io::stderr(), "cuarrow: {}", printable(&error.to_string()));
            1
        }
        // `--help` and `--version` end here too.
        Err(usage) => {
            let _ = usage.print();
            usage.exit_code() as u8
        }
    };
    // Only a Rust program does this by itself at exit.
    let _ = io::stdout().flush();
    code
}

fn run(arguments: Arguments) -> Result<()> {
    // Looking for a GPU starts CUDA, which some commands have no need of.
    let name = if arguments.device.is_empty() { "auto" } else { &arguments.device };
    let device = || name.parse::<Device>();
    let chosen = || (name != "auto").then(device).transpose();
    match &arguments.command {
        Command::Demo(options) => demo::run(&device()?, options),
        Command::Serve(options) => serve::run(&device()?, options),
        Command::Ls(server) => client::list(server),
        Command::Ps(server) => client::status(server),
        Command::Put(options) => client::put(chosen()?, options),
        Command::Rm(options) => client::remove(options),
        Command::Get(options) => get::run(options),
        Command::Doctor(options) => doctor::run(name, options),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Arguments::command(), "cuarrow", &mut script);
            io::stdout().write_all(&script).io_context("cannot print")
        }
        Command::Replay(options) => replay::run(&device()?, options),
        Command::DemoReader(options) => demo::reader::run(options),
        Command::DoctorProbe(options) => doctor::probe::run(&device()?, options),
    }
}

/// Prints a report, in words or as JSON. Unlike `println!`, this does not panic when the output is closed.
fn print(report: &(impl std::fmt::Display + serde::Serialize), json: bool) -> Result<()> {
    // JSON may leave DEL and the C1 controls as they are, and a terminal obeys them.
    let escape = |c: char| if c.is_control() { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() };
    let text = match json {
        true => serde_json::to_string(report).io_context("cannot write JSON")?.chars().map(escape).collect(),
        false => report.to_string(),
    };
    writeln!(io::stdout(), "{text}").io_context("cannot print")
}
