//! Finding NVRTC, and calling it.
//!
//! It is loaded here rather than through cudarc, which finds it by name only and panics if it cannot.

use std::collections::HashMap;
use std::ffi::{c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs, ptr};

use cuarrow_base::{Mutex, PerProcess};
use cuarrow_memory::{Error, ErrorKind, Result};
use libloading::Library;

use super::c_string;

type Program = *mut c_void;
type CStrings = *const *const c_char;
/// A program's output is fetched with two calls: one for its size, and one for its bytes.
type Output =
    (unsafe extern "C" fn(Program, *mut usize) -> c_int, unsafe extern "C" fn(Program, *mut u8) -> c_int);

/// The oldest major version that is looked for.
const MIN_MAJOR_VERSION: u32 = 12;
const MAX_MAJOR_VERSION: u32 = 13;
/// The kernels take `__grid_constant__` arguments, which older GPUs lack.
const MIN_ARCHITECTURE: u32 = 70;
/// NVRTC 13 cannot compile for older GPUs than this, so they need NVRTC 12.
const MIN_ARCHITECTURE_OF_13: u32 = 75;

/// The only failure of NVRTC that is caused by the source.
const NVRTC_ERROR_COMPILATION: c_int = 6;

static ADDED_FOLDERS: OnceLock<Vec<PathBuf>> = OnceLock::new();

pub(super) struct Nvrtc {
    /// Major and minor.
    pub(super) version: (c_int, c_int),
    architectures: Vec<c_int>,
    create:
        unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, CStrings, CStrings) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, CStrings) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    log: Output,
    cubin: Output,
    _libraries: Vec<Library>,
}

impl Nvrtc {
    /// A compiler for `architecture`. A driver cannot load code from a later major version than its own.
    pub(super) fn get(architecture: u32, driver_major: Option<u32>) -> Result<&'static Self> {
        static LOADED: PerProcess<Mutex<HashMap<PathBuf, &'static Nvrtc>>> = PerProcess::new();
        if architecture < MIN_ARCHITECTURE {
            let message = format!("operations need compute capability 7.0 or later, not sm_{architecture}");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let newest =
            if architecture < MIN_ARCHITECTURE_OF_13 { MIN_MAJOR_VERSION } else { MAX_MAJOR_VERSION };
        let (mut loaded, major) =
            (LOADED.get().lock(), driver_major.unwrap_or(newest).clamp(MIN_MAJOR_VERSION, newest));
        let (mut unloadable, mut unsuitable) = (None, None);
        for path in candidates(major) {
            // SAFETY: the user has named this library as NVRTC, or it has NVRTC's name.
            let open = || unsafe { Self::open(&path) }.map(|nvrtc| &*Box::leak(Box::new(nvrtc)));
            match loaded
                .get(&path)
                .copied()
                .map_or_else(open, Ok)
                .inspect(|nvrtc| _ = loaded.insert(path.clone(), nvrtc))
            {
                Ok(nvrtc) if driver_major.is_some_and(|driver| nvrtc.version.0 as u32 > driver) => {
                    unsuitable.get_or_insert(format!("{path:?} is newer than the driver"));
                }
                Ok(nvrtc) if nvrtc.architectures.contains(&(architecture as c_int)) => return Ok(nvrtc),
                Ok(nvrtc) => {
                    _ = unsuitable.get_or_insert(format!("{path:?} has only {:?}", nvrtc.architectures))
                }
                Err(cause) => _ = unloadable.get_or_insert(format!("{path:?}: {cause}")),
            }
        }
        let package = if major == MIN_MAJOR_VERSION { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
        let message = format!(
            "no NVRTC for sm_{architecture} can be loaded ({}): install the CUDA {major} toolkit, or run \
             `pip install {package}`. Outside the Python package, also set CUARROW_NVRTC to the path of its \
             libnvrtc.so.{major}",
            unsuitable.or(unloadable).unwrap_or_default(),
        );
        Err(Error::new(ErrorKind::Unsupported, message))
    }

    /// # Safety
    ///
    /// The library at `path`, if there is one, is NVRTC.
    unsafe fn open(path: &Path) -> Result<Self, libloading::Error> {
        // SAFETY: NVRTC is safe to load, and has these functions with these signatures. The libraries are
        // kept for as long as the functions.
        unsafe {
            let library = Library::new(path)?;
            let mut version = (0, 0);
            library.get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("nvrtcVersion")?(
                &mut version.0,
                &mut version.1,
            );
            // NVRTC opens its builtins library by name. Outside the loader's path, that fails unless the library is
            // already open.
            let companion = format!("libnvrtc-builtins.so.{}.{}", version.0, version.1);
            let companion = Library::new(path.with_file_name(companion)).ok();
            let (mut count, fill) =
                (0, |name| library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(name));
            fill("nvrtcGetNumSupportedArchs")?(&mut count);
            let mut architectures = vec![0; count as usize];
            fill("nvrtcGetSupportedArchs")?(architectures.as_mut_ptr());
            Ok(Self {
                version,
                architectures,
                create: *library.get("nvrtcCreateProgram")?,
                compile: *library.get("nvrtcCompileProgram")?,
                destroy: *library.get("nvrtcDestroyProgram")?,
                log: (*library.get("nvrtcGetProgramLogSize")?, *library.get("nvrtcGetProgramLog")?),
                cubin: (*library.get("nvrtcGetCUBINSize")?, *library.get("nvrtcGetCUBIN")?),
                _libraries: companion.into_iter().chain([library]).collect(),
            })
        }
    }

    /// Compiles to a cubin. Each header is a name and a text that the source may include.
    pub(super) fn compile(
        &self,
        name: &str,
        source: &str,
        headers: &[(&str, &str)],
        options: &[String],
    ) -> Result<Vec<u8>> {
        let (name, source, mut program) = (c_string(name)?, c_string(source)?, ptr::null_mut());
        let lists: [Result<Vec<_>>; 3] = [
            headers.iter().map(|header| c_string(header.0)).collect(),
            headers.iter().map(|header| c_string(header.1)).collect(),
            options.iter().map(|option| c_string(option.as_str())).collect(),
        ];
        let lists = lists.into_iter().collect::<Result<Vec<_>>>()?;
        let [names, texts, options] =
            [0, 1, 2].map(|list| lists[list].iter().map(|text| text.as_ptr()).collect::<Vec<_>>());
        // SAFETY: every text is a C string, and the counts match the arrays. Each output is read into a buffer
        // of the size that NVRTC gave, and the program is destroyed last.
        unsafe {
            let status = (self.create)(
                &mut program,
                source.as_ptr(),
                name.as_ptr(),
                names.len() as c_int,
                texts.as_ptr(),
                names.as_ptr(),
            );
            if status != 0 {
                return Err(Error::new(
                    ErrorKind::Driver,
                    format!("nvrtcCreateProgram failed with error {status}"),
                ));
            }
            let status = (self.compile)(program, options.len() as c_int, options.as_ptr());
            let fetch = |(size_of, bytes_of): Output| {
                let mut size = 0;
                let mut bytes = vec![0; if size_of(program, &mut size) == 0 { size } else { 0 }];
                (!bytes.is_empty() && bytes_of(program, bytes.as_mut_ptr()) == 0).then_some(bytes)
            };
            let outcome = (status == 0)
                .then(|| fetch(self.cubin))
                .flatten()
                .ok_or_else(|| fetch(self.log).unwrap_or_default());
            (self.destroy)(&mut program);
            outcome.map_err(|log| {
                let log = String::from_utf8_lossy(&log);
                let message = format!(
                    "it does not compile (NVRTC error {status}):\n{}",
                    log.trim_end_matches(['\0', '\n'])
                );
                Error::new(
                    if status == NVRTC_ERROR_COMPILATION {
                        ErrorKind::InvalidArgument
                    } else {
                        ErrorKind::Driver
                    },
                    message,
                )
            })
        }
    }
}

/// Names folders in which to look for `libnvrtc.so`, ahead of the loader's path and the CUDA toolkit. The Python
/// package uses this for the folders of NVIDIA's wheels.
///
/// Call it before the first kernel is compiled. Only the first call in a process has any effect, and `CUARROW_NVRTC`
/// overrides it. A folder that has no NVRTC is skipped.
///
/// # Safety
///
/// A library that is found is loaded and run. So any `libnvrtc.so` in these folders must really be NVRTC, as one on the
/// loader's path must.
pub unsafe fn set_nvrtc_folders(folders: Vec<PathBuf>) {
    _ = ADDED_FOLDERS.set(folders);
}

/// The paths to try, in order. If the user names a library, it is the only one tried.
fn candidates(newest: u32) -> Vec<PathBuf> {
    if let Some(path) = env::var_os("CUARROW_NVRTC").filter(|path| !path.is_empty()) {
        return vec![fs::canonicalize(&path).unwrap_or(path.into())];
    }
    let toolkits =
        ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env::var_os).chain(["/usr/local/cuda".into()]);
    let toolkits =
        toolkits.filter(|toolkit| !toolkit.is_empty()).map(|toolkit| Path::new(&toolkit).join("lib64"));
    let added = ADDED_FOLDERS.get().into_iter().flatten().cloned();
    let folders: Vec<_> = added.chain([PathBuf::new()]).chain(toolkits).collect();
    let names = (MIN_MAJOR_VERSION..=newest).rev().map(|major| format!("libnvrtc.so.{major}"));
    names.flat_map(|name| folders.iter().map(move |folder| folder.join(&name))).collect()
}
