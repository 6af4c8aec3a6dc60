//! cuarrow for C. `include/cuarrow.h` is generated from this crate, so the comments of exported items are written for C
//! programmers. The rules that all calls share are in `cbindgen.toml`.
//!
//! A pointer argument is an `Option<&T>` if the call borrows it, an `Option<Box<T>>` if the call frees it, and an
//! `Option<&mut MaybeUninit<T>>` if the call writes a result there. A null pointer arrives as `None`.

#![allow(clippy::missing_safety_doc, reason = "the header states what every caller must ensure")]

// The header has the functions in the order of these modules. The blank lines keep rustfmt from sorting them all.
mod status;

mod contexts;
mod resources;

mod buffers;
mod callbacks;

mod arrays;
mod writable;

mod operations;

mod elementwise;

mod contract;

mod server;

mod client;

mod channels;
mod ipc_handles;

// These export no functions.
mod arguments;
mod borrowed;
mod export;
