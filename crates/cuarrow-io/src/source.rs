//! [`Source`]: what to read, and the files that it stands for.

use std::fmt;
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{self, Path, PathBuf};

use cuarrow_memory::{Error, IoContext, Result};
use rustix::fs::OFlags;
use walkdir::{DirEntry, WalkDir};

use crate::error::{invalid_argument, invalid_data, unsupported};
use crate::interrupt::{self, Interruptible};
use crate::partitions::{Folders, folders_of};

pub(crate) type Reader = Box<dyn Read + Send>;

/// Files, folders or a stream of bytes to read. A path converts to a source.
///
/// A folder stands for the files below it, in the order of their names. Names that start with `.` or `_` are left out, and
/// a subfolder such as `year=2013` adds a column.
pub struct Source(Kind);

enum Kind {
    Path(PathBuf),
    Paths(Vec<PathBuf>),
    Reader(String, Reader),
}

impl Source {
    /// Files or folders that have the same columns, in this order. Every folder such as `year=2013` in these paths adds a column.
    pub fn paths(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        Self(Kind::Paths(paths.into_iter().map(|path| path.as_ref().into()).collect()))
    }

    /// The bytes of one file, which errors call `name`. Parquet is first copied to a temporary file, since its index is at
    /// its end.
    pub fn reader(name: impl Into<String>, reader: impl Read + Send + 'static) -> Self {
        Self(Kind::Reader(name.into(), Box::new(reader)))
    }

    /// How progress and errors name the whole source.
    pub(crate) fn name(&self) -> String {
        match &self.0 {
            Kind::Path(path) => format!("{path:?}"),
            Kind::Paths(paths) if paths.len() == 1 => format!("{:?}", paths[0]),
            Kind::Paths(paths) => format!("{} files", paths.len()),
            Kind::Reader(name, _) => name.clone(),
        }
    }

    /// The files of the source. There is always at least one.
    pub(crate) fn into_inputs(self) -> Result<Vec<Input>> {
        let is_list = matches!(self.0, Kind::Paths(_));
        let paths = match self.0 {
            Kind::Path(path) => vec![path],
            Kind::Paths(paths) if paths.is_empty() => {
                return Err(invalid_argument("there are no files to read"));
            }
            Kind::Paths(paths) => paths,
            Kind::Reader(name, reader) => {
                return Ok(vec![Input { name, source: FileSource::Reader(reader), folders: vec![] }]);
            }
        };
        let mut inputs = Vec::new();
        for path in paths {
            let named = |error| cannot_read(&format!("{path:?}"), error);
            for file in if path.is_dir() { files_in(&path).map_err(named)? } else { vec![path.clone()] } {
                let folders =
                    folders_of(if is_list { &file } else { file.strip_prefix(&path).unwrap_or(&file) })
                        .map_err(named)?;
                // The file may be opened later, after the working directory has changed.
                let (name, source) =
                    (format!("{file:?}"), FileSource::Path(path::absolute(&file).unwrap_or(file)));
                inputs.push(Input { name, source, folders });
            }
        }
        Ok(inputs)
    }
}

impl<P: AsRef<Path>> From<P> for Source {
    fn from(path: P) -> Self {
        Self(Kind::Path(path.as_ref().into()))
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Source({})", self.name())
    }
}

fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let is_data = |entry: &DirEntry| match entry.file_name().as_bytes() {
        _ if entry.depth() == 0 => true,
        name @ [b'_', ..] => entry.file_type().is_dir() && name.contains(&b'='),
        name => !name.starts_with(b"."),
    };
    let mut files = Vec::new();
    for entry in WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter().filter_entry(is_data)
    {
        let entry = entry
            .map_err(|cause| io::Error::other(format!("{:?}", cause.to_string())))
            .io_context("it cannot be listed")?;
        if entry.file_type().is_file() {
            files.push(entry.into_path());
        }
    }
    if files.is_empty() { Err(invalid_argument("the folder has no data files")) } else { Ok(files) }
}

pub(crate) fn cannot_read(name: &str, error: Error) -> Error {
    error.context(format!("cannot read {name}"))
}

/// One file of a source.
pub(crate) struct Input {
    /// How errors name the file.
    pub(crate) name: String,
    pub(crate) source: FileSource,
    pub(crate) folders: Folders,
}

/// Where a file's bytes come from.
pub(crate) enum FileSource {
    Path(PathBuf),
    /// A regular file that has been opened.
    File(File),
    Reader(Reader),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FileFormat {
    Parquet,
    Arrow,
}

/// A file that has been opened, and of which nothing has been consumed.
pub(crate) enum Opened {
    File(File),
    /// A pipe, or anything else that cannot seek.
    Stream(Reader),
}

impl FileSource {
    /// Whether opening or reading could block: true for anything but a regular file.
    #[cfg(feature = "parquet")]
    pub(crate) fn may_block(&self) -> bool {
        matches!(self, Self::Reader(_)) || matches!(self, Self::Path(path) if !path.is_file())
    }

    /// Opens the file, and finds its format from its first bytes. `is_stopped` is called when a signal interrupts a
    /// read.
    pub(crate) fn open(self, is_stopped: fn() -> bool) -> Result<(Opened, FileFormat)> {
        let file = match self {
            Self::Path(path) => {
                interrupt::open(&path, OFlags::RDONLY, is_stopped).io_context("it cannot be opened")?
            }
            Self::File(file) => file,
            Self::Reader(reader) => return open_stream(reader),
        };
        let metadata = file.metadata().io_context("it cannot be opened")?;
        if !metadata.is_file() {
            return open_stream(Box::new(Interruptible(file, is_stopped)));
        }
        let mut magic = vec![0; MAGIC_BYTES.min(metadata.len() as usize)];
        file.read_exact_at(&mut magic, 0).io_context("it cannot be read")?;
        Ok((Opened::File(file), format_of(&magic)?))
    }
}

impl From<Opened> for FileSource {
    fn from(opened: Opened) -> Self {
        match opened {
            Opened::File(file) => Self::File(file),
            Opened::Stream(reader) => Self::Reader(reader),
        }
    }
}

/// This many bytes tell the formats apart.
const MAGIC_BYTES: usize = 8;

fn open_stream(mut reader: Reader) -> Result<(Opened, FileFormat)> {
    let mut magic = Vec::new();
    reader.by_ref().take(MAGIC_BYTES as u64).read_to_end(&mut magic).io_context("it cannot be read")?;
    let format = format_of(&magic)?;
    Ok((Opened::Stream(Box::new(Cursor::new(magic).chain(reader))), format))
}

fn format_of(magic: &[u8]) -> Result<FileFormat> {
    match magic {
        [] => Err(invalid_data("it is empty")),
        [b'P', b'A', b'R', b'1', ..] => Ok(FileFormat::Parquet),
        [b'P', b'A', b'R', b'E', ..] => Err(unsupported("it is encrypted")),
        // Feather V1 is passed on, so that the Arrow reader can refuse it by name.
        [b'A', b'R', b'R', b'O', b'W', b'1', ..]
        | [b'F', b'E', b'A', b'1', ..]
        | [0xff, 0xff, 0xff, 0xff, ..] => Ok(FileFormat::Arrow),
        // A stream from before Arrow 0.15 starts with a length that keeps the body aligned, and then the small offset
        // of a table.
        [low, _, _, _, 4..=255, 0, 0, 0] if low % 8 == 4 => Ok(FileFormat::Arrow),
        _ => Err(invalid_data(
            "the formats that can be read are Parquet, Arrow file, Feather V2 and Arrow stream",
        )),
    }
}
