//! Compiling a kernel's source for either device, through the cache on disk.

mod cxx;
mod disk;
mod nvrtc;

use std::ffi::CString;
use std::sync::atomic::{AtomicUsize, Ordering};

use cuarrow_memory::Result;
use object::{Object, ObjectSymbol, SymbolFlags, SymbolKind};
use sha2::{Digest, Sha256};

use self::disk::DiskCache;
use self::nvrtc::Nvrtc;
pub use self::nvrtc::set_nvrtc_folders;
use crate::errors::invalid;

/// A SHA-256 hash that identifies a kernel or its compiled code.
pub(crate) type CacheKey = [u8; 32];

/// The files that a kernel may include, and their text.
const HEADERS: [(&str, &str); 3] = [
    ("cuarrow.cuh", include_str!("../cuarrow.cuh")),
    ("stdint.h", include_str!("stdint.h")),
    ("cstdint", include_str!("stdint.h")),
];

static COMPILATIONS: AtomicUsize = AtomicUsize::new(0);

/// The number of times that this process has run a compiler, for either device. A compilation that fails is counted.
/// Code that comes from the cache on disk is not.
pub fn compilations() -> usize {
    COMPILATIONS.load(Ordering::Relaxed)
}

/// A hash of some parts. Their lengths are included, so moving a boundary between parts changes the hash.
pub(crate) fn digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> CacheKey {
    let hash = parts
        .into_iter()
        .fold(Sha256::new(), |hash, part| hash.chain_update(part.len().to_le_bytes()).chain_update(part));
    hash.finalize().into()
}

pub(crate) fn c_string(text: impl Into<Vec<u8>>) -> Result<CString> {
    CString::new(text).map_err(|_| invalid("its text has a NUL in it"))
}

/// A kernel in C++.
pub(crate) struct Source {
    pub(crate) text: String,
    /// Source that is compiled after `text`, to check the signature of the kernel's function.
    pub(crate) check: String,
}

/// Compiles the kernel `name` for an architecture such as 90.
pub(crate) fn cubin(
    name: &str,
    source: &Source,
    architecture: u32,
    driver_major: Option<u32>,
) -> Result<Vec<u8>> {
    let nvrtc = Nvrtc::get(architecture, driver_major)?;
    let mut options = vec![format!("--gpu-architecture=sm_{architecture}")];
    options.extend(["--std=c++17", "--device-int128"].map(String::from));
    // A function or a lambda needs no `__device__`, as on the host.
    options.push("--device-as-default-execution-space".into());
    // Fusing `a * b + c` rounds once instead of twice, which would not match arrow-rs.
    options.push("--fmad=false".into());
    // A header from the working folder would not be part of the key.
    options.push("--no-source-include".into());
    // NVRTC's own cache adds nothing to ours, and starts the driver.
    options.extend((nvrtc.version >= (12, 9)).then(|| "--no-cache".into()));
    compile_and_check_entry(name, &source.text, &source.check, |text| {
        cached(text, &format!("{:?} {options:?}", nvrtc.version), || {
            nvrtc.compile(&format!("{name}.cu"), text, &HEADERS, &options)
        })
    })
}

/// Compiles the kernel `name` to a shared library, which also has the functions of `runner.h`.
pub(crate) fn shared_library(name: &str, source: &Source) -> Result<Vec<u8>> {
    let runner = format!("#define CUARROW_ENTRY {name}\n#line 1 \"runner.h\"\n{}", include_str!("runner.h"));
    c_string(source.text.as_str())?;
    compile_and_check_entry(name, &source.text, &format!("{}{runner}", source.check), |text| {
        cxx::compile(name, text)
    })
}

/// Compiles `text` and then `tail`, and checks that the result has the kernel `name`.
fn compile_and_check_entry(
    name: &str,
    text: &str,
    tail: &str,
    compile: impl Fn(&str) -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let code = compile(&format!("{text}\n{tail}"));
    match &code {
        Ok(code) => check_entry(name, code)?,
        // A misspelt name makes the tail fail too, with an unclear message. So look for the name in `text` alone.
        Err(_) if !tail.is_empty() => check_entry(name, &compile(text)?)?,
        Err(_) => {}
    }
    code
}

fn check_entry(name: &str, code: &[u8]) -> Result<()> {
    /// The flag that tells a kernel from the other functions in a cubin.
    const CUDA_ENTRY: u8 = 0x10;
    let file =
        object::File::parse(code).map_err(|cause| invalid("its code cannot be read").with_source(cause))?;
    let is_entry = |symbol: &object::Symbol| symbol.kind() == SymbolKind::Text && symbol.is_definition();
    let flagged = file.symbols().filter(
        |symbol| matches!(symbol.flags(), SymbolFlags::Elf { st_other, .. } if st_other & CUDA_ENTRY != 0),
    );
    let entries =
        flagged.chain(file.dynamic_symbols()).filter(is_entry).filter_map(|symbol| symbol.name().ok());
    let mut entries: Vec<_> = entries.collect();
    if entries.contains(&name) {
        return Ok(());
    }
    entries.retain(|entry| !entry.starts_with("cuarrow_"));
    entries.sort_unstable();
    Err(invalid(format!(
        "there is no `extern \"C\" __global__` function {name:?}: the source has {entries:?}"
    )))
}

/// The cached code for this source and compiler. If there is none, this calls `compile` and caches the result.
fn cached(source: &str, compiler: &str, compile: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let parts = [source, compiler].into_iter().chain(HEADERS.map(|(_, text)| text));
    let (key, disk) = (digest(parts.map(str::as_bytes)), DiskCache::of_user());
    if let Some(code) = disk.as_ref().and_then(|disk| disk.get(&key)) {
        return Ok(code);
    }
    COMPILATIONS.fetch_add(1, Ordering::Relaxed);
    let code = compile()?;
    if let Some(Err(error)) = disk.map(|disk| disk.put(&key, &code)) {
        tracing::debug!(%error, "cannot cache a kernel");
    }
    Ok(code)
}
