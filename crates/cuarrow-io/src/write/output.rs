//! Opening the file that is written, and replacing an existing file only when the new one is complete.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;
use cuarrow_memory::{IoContext, Result};
use rustix::fs::OFlags;

use crate::interrupt;

pub(super) enum Output {
    /// A file that appears whole or not at all.
    Replacement(AtomicWriteFile),
    /// A named pipe or a device file, which is written in place because it must not be replaced.
    Direct(File),
}

impl Output {
    pub(super) fn create(path: &Path, is_stopped: fn() -> bool) -> Result<Self> {
        let existing = match fs::metadata(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            found => Some(found.io_context("it cannot be made")?),
        };
        if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
            return interrupt::open(path, OFlags::WRONLY, is_stopped)
                .map(Self::Direct)
                .io_context("it cannot be opened");
        }
        let file = AtomicWriteFile::open(follow_links(path)).io_context("it cannot be made")?;
        // Only root can keep another user's ownership. When `atomic-write-file` cannot, it does not keep the group
        // either. Under another group, the same mode would let other people read the file.
        if let Some(existing) = existing {
            fchown(file.as_file(), None, Some(existing.gid())).io_context("its group cannot be kept")?;
        }
        Ok(Self::Replacement(file))
    }

    pub(super) fn file(&mut self) -> &mut (dyn Write + Send) {
        match self {
            Self::Replacement(file) => file,
            Self::Direct(file) => file,
        }
    }

    pub(super) fn commit(self) -> Result<()> {
        match self {
            Self::Replacement(file) => file.commit().io_context("it cannot be put in place"),
            Self::Direct(_) => Ok(()),
        }
    }
}

/// Follows symbolic links to the file's own path. Unlike `canonicalize`, it also follows a link to a file that does not
/// exist yet.
fn follow_links(path: &Path) -> PathBuf {
    /// Linux has the same limit.
    const MAX_LINKS: usize = 40;
    let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    std::iter::successors(Some(path.into()), follow).take(1 + MAX_LINKS).last().unwrap_or_default()
}
