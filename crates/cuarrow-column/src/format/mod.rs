//! Arrow's IPC format.
//!
//! arrow-rs's readers need each body on the host, so the walk over a message's nodes and buffers is ours.

mod body;
mod decode;
mod dictionaries;
mod framing;
mod held;
mod input;
mod pairs;
mod reader;
mod schema;
mod writer;

pub use held::HoldingWriter;
pub use reader::{IpcReader, IpcReaderBuilder};
pub use schema::{check_encodable, decode_schema, decode_schema_message};
pub use writer::{IpcWriter, encode_schema_message};
