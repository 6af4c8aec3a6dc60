//! Arrow's IPC format: reading and writing streams and files, and encoding schemas.
//!
//! arrow-rs's readers need each message's body on the host, so this module has its own walk through a message's nodes
//! and buffers.

mod body;
mod decode;
mod dictionaries;
mod framing;
mod holding_writer;
mod input;
mod pairs;
mod reader;
mod schema;
mod writer;

pub use holding_writer::HoldingWriter;
pub use reader::{IpcReader, IpcReaderBuilder};
pub use schema::{check_encodable, decode_schema, decode_schema_message};
pub use writer::{IpcWriter, encode_schema_message};
