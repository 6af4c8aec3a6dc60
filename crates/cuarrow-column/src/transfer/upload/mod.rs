//! Uploading arrays. The chunks of a column are copied straight to their places in its final buffers.
//!
//! A [`LevelPlan`](level::LevelPlan) plans one array from its chunks, and copies nothing. The threads that fill the
//! pinned staging memory then adjust offsets, bitmaps, keys and views as they copy them.

mod arrays;
mod batch;
mod bits;
mod dictionaries;
mod finish;
mod level;
mod piece;
mod steps;
mod table;
mod target;

pub(crate) use self::arrays::{upload, upload_chunks, upload_in_steps};
pub use self::batch::split_into_groups;
pub use self::dictionaries::UploadedDictionaries;
pub use self::table::{HostChunks, TableUpload};
