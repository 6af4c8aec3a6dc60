//! Compiling a kernel for the host device, with the system's C++ compiler.

use std::collections::HashMap;
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::{env, fs};

use cuarrow_base::{Mutex, PerProcess};
use cuarrow_memory::IoContext;
use cuarrow_memory::Result;

use super::{HEADERS, cached};
use crate::errors::{invalid, unsupported};

/// The options leave out the standard headers, so a kernel has only what it would have on a GPU. As on a GPU,
/// `a * b + c` is never fused. `-Bsymbolic` keeps a kernel named `step` or `index` from being replaced by the C
/// library's function of that name.
const OPTIONS: &str = "-std=c++17 -O2 -shared -fPIC -nostdinc -I. -fvisibility=hidden -ffp-contract=off \
                       -fno-strict-aliasing -fno-math-errno -fno-exceptions -Werror=return-type -Wno-narrowing \
                       -Wl,-Bsymbolic";

/// The names that make sense only on a GPU, or only if the threads of a block or a warp run at the same time.
const GPU_ONLY_NAMES: &str = "__shared__ __syncthreads __syncthreads_and __syncthreads_or __syncthreads_count \
    __syncwarp __ballot_sync __all_sync __any_sync __activemask __shfl_sync __shfl_up_sync __shfl_down_sync \
    __shfl_xor_sync __match_any_sync __match_all_sync __reduce_add_sync __reduce_min_sync __reduce_max_sync \
    __reduce_and_sync __reduce_or_sync __reduce_xor_sync __threadfence __threadfence_block warpSize asm";

/// Each of those names is defined as itself with this prefix. That is an unknown name, so the compiler's error tells
/// us which one the kernel used.
const GPU_ONLY_PREFIX: &str = "cuarrow_needs_a_gpu_for_";

/// Compiles `source` to a shared library. `name` is what messages call the file.
pub(super) fn compile(name: &str, source: &str) -> Result<Vec<u8>> {
    let compiler =
        env::var("CXX").ok().filter(|compiler| !compiler.trim().is_empty()).unwrap_or("c++".into());
    let marks: String =
        GPU_ONLY_NAMES.split(' ').map(|name| format!("#define {name} {GPU_ONLY_PREFIX}{name}\n")).collect();
    let source =
        format!("#line 1 \"host.h\"\n{}{marks}#line 1 \"{name}.cu\"\n{source}", include_str!("host.h"));
    cached(&source, &format!("{} {OPTIONS} {}", version(&compiler)?, env::consts::ARCH), || {
        let folder = tempfile::tempdir().io_context("cannot make a folder to compile in")?;
        for (file, text) in HEADERS.into_iter().chain([("kernel.cpp", source.as_str())]) {
            fs::write(folder.path().join(file), text).io_context("cannot write the source to compile")?;
        }
        let output = run(&compiler, &format!("{OPTIONS} kernel.cpp -o kernel.so -lm"), folder.path())?;
        if output.status.success() {
            return fs::read(folder.path().join("kernel.so"))
                .io_context("cannot read what the compiler made");
        }
        let log = String::from_utf8_lossy(&output.stderr);
        let mut words = log.split(|character: char| !character.is_alphanumeric() && character != '_');
        Err(match words.find_map(|word| word.strip_prefix(GPU_ONLY_PREFIX)) {
            Some(name) => unsupported(format!(
                "it uses `{name}`, which needs a GPU: the host device runs one thread at a time, with no blocks or warps"
            )),
            None => invalid(format!("it does not compile ({compiler}):\n{}", log.trim_end())),
        })
    })
}

fn version(compiler: &str) -> Result<String> {
    static VERSIONS: PerProcess<Mutex<HashMap<String, String>>> = PerProcess::new();
    if let Some(version) = VERSIONS.get().lock().get(compiler) {
        return Ok(version.clone());
    }
    let output = run(compiler, "--version", Path::new("/"))?;
    let version = format!("{compiler} {}", String::from_utf8_lossy(&output.stdout));
    VERSIONS.get().lock().insert(compiler.into(), version.clone());
    Ok(version)
}

/// `compiler` may have arguments of its own, as in `ccache g++`.
fn run(compiler: &str, arguments: &str, folder: &Path) -> Result<Output> {
    let mut words = compiler.split_whitespace().chain(arguments.split_whitespace());
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words).current_dir(folder).stdin(Stdio::null()).output().map_err(|cause| {
        unsupported(format!(
            "the host device needs a C++ compiler to run a kernel, and {compiler:?} cannot be started ({cause}): \
             install g++ or clang++, or name one in CXX"
        ))
    })
}
