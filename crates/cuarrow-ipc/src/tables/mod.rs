//! Named tables for any number of readers, over channels. `format/server.md` specifies the requests.

mod client;
mod messages;
mod read;
mod readers;
mod registry;
#[cfg(test)]
mod released;
mod server;
mod service;
mod storage;
mod table;
mod ticket;

pub use client::Client;
pub use messages::{ReaderInfo, ServerStatus, TableInfo};
pub use read::TableRead;
pub use server::{Server, ServerBuilder};
pub use ticket::Ticket;
