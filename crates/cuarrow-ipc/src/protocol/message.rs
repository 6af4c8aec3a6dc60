//! Messages, and their FlatBuffers encoding.

use bytes::Bytes;
use cuarrow_memory::{Error, ErrorKind, Result};
use flatbuffers::{FlatBufferBuilder, Vector, WIPOffset};

use super::channel_generated::cuarrow::channel as fb;
use super::{MAX_TEXT_LEN, violation};

pub(crate) type Node = fb::Node;
pub(crate) type Span = fb::Span;

/// A decoded message. `format/channel.fbs` documents each variant.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Message {
    Hello {
        version: u32,
        features: u64,
        label: String,
        request: Bytes,
    },
    Open {
        label: String,
        request: Bytes,
    },
    Progress(Progress),
    Cancel(String),
    Accept {
        version: u32,
        features: u64,
        params: StreamParams,
    },
    /// `kind` is `NotFound`, `Busy` or `Rejected`.
    Reject {
        reason: String,
        kind: ErrorKind,
    },
    Chunk(ChunkInfo),
    Batch(Description),
    Retire(u64),
    Finish,
    Abort(String),
    Closing,
    Ring,
    Wake,
}

/// The parameters of a stream, which the sender gives when it accepts the request.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct StreamParams {
    /// The device's UUID.
    pub(crate) device: [u8; 16],
    /// From [`schema::encode`](super::schema::encode).
    pub(crate) schema: Bytes,
    pub(crate) window: u32,
}

/// A receiver's report of the batches and chunks that it has taken, and the leases and chunks that it has given up.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Progress {
    pub(crate) delivered: u64,
    pub(crate) mapped: u64,
    pub(crate) released: Vec<u64>,
    pub(crate) unmapped: Vec<u64>,
}

/// A chunk's id, and its position in its region.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ChunkInfo {
    pub(crate) id: u64,
    pub(crate) region: u64,
    pub(crate) region_len: usize,
    pub(crate) chunk_len: usize,
    pub(crate) slot: usize,
}

/// One slot of one region.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RegionSlot {
    pub(super) region: u64,
    pub(super) slot: usize,
}

/// The body of a `Batch` message: the structure of a batch, and where its buffers are.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Description {
    pub(crate) rows: usize,
    pub(crate) nodes: Vec<Node>,
    pub(crate) spans: Vec<Span>,
    pub(crate) metadata: Bytes,
}

impl Description {
    /// An upper bound on the length of the frame.
    pub(crate) fn encoded_len(&self) -> usize {
        size_of_val(&self.nodes[..]) + size_of_val(&self.spans[..]) + self.metadata.len() + 256
    }
}

impl Message {
    /// The `Reject` that reports `error` to the receiver.
    pub(crate) fn refusal(error: &Error) -> Self {
        let kind = Some(error.kind()).filter(|kind| matches!(kind, ErrorKind::NotFound | ErrorKind::Busy));
        Self::Reject { reason: shorten(&error.to_string()).into(), kind: kind.unwrap_or(ErrorKind::Rejected) }
    }

    pub(crate) fn name(&self) -> &'static str {
        self.kind().variant_name().unwrap_or_default()
    }

    fn kind(&self) -> fb::Body {
        match self {
            Self::Hello { .. } => fb::Body::Hello,
            Self::Progress(_) => fb::Body::Progress,
            Self::Cancel(_) => fb::Body::Cancel,
            Self::Accept { .. } => fb::Body::Accept,
            Self::Reject { .. } => fb::Body::Reject,
            Self::Chunk(_) => fb::Body::Chunk,
            Self::Batch(_) => fb::Body::Batch,
            Self::Retire(_) => fb::Body::Retire,
            Self::Finish => fb::Body::Finish,
            Self::Abort(_) => fb::Body::Abort,
            Self::Open { .. } => fb::Body::Open,
            Self::Closing => fb::Body::Closing,
            Self::Ring => fb::Body::Ring,
            Self::Wake => fb::Body::Wake,
        }
    }

    /// Encodes a whole frame, with its length prefix. The frame is then the builder's `finished_data`.
    pub(crate) fn encode(&self, stream: u64, builder: &mut FlatBufferBuilder<'static>) {
        macro_rules! table {
            ($table:ident, $args:ident { $($fields:tt)* }) => {{
                let args = fb::$args { $($fields)* };
                fb::$table::create(builder, &args).as_union_value()
            }};
        }
        builder.reset();
        let body = match self {
            Self::Hello { version, features, label, request } => table!(
                Hello,
                HelloArgs {
                    version: *version,
                    features: *features,
                    label: text(builder, label),
                    request: Some(builder.create_vector(request))
                }
            ),
            Self::Progress(Progress { delivered, mapped, released, unmapped }) => table!(
                Progress,
                ProgressArgs {
                    delivered: *delivered,
                    mapped: *mapped,
                    released: Some(builder.create_vector(released)),
                    unmapped: Some(builder.create_vector(unmapped))
                }
            ),
            Self::Cancel(reason) => table!(Cancel, CancelArgs { reason: text(builder, reason) }),
            Self::Accept { version, features, params: StreamParams { device, schema, window } } => table!(
                Accept,
                AcceptArgs {
                    version: *version,
                    features: *features,
                    device: Some(builder.create_vector(device)),
                    schema: Some(builder.create_vector(schema)),
                    window: *window
                }
            ),
            Self::Reject { reason, kind } => {
                table!(
                    Reject,
                    RejectArgs {
                        reason: text(builder, reason),
                        not_found: *kind == ErrorKind::NotFound,
                        busy: *kind == ErrorKind::Busy
                    }
                )
            }
            Self::Chunk(info) => table!(
                Chunk,
                ChunkArgs {
                    id: info.id,
                    region: info.region,
                    region_length: info.region_len as u64,
                    chunk_length: info.chunk_len as u64,
                    slot: info.slot as u64
                }
            ),
            Self::Batch(Description { rows, nodes, spans, metadata }) => table!(
                Batch,
                BatchArgs {
                    rows: *rows as u64,
                    nodes: Some(builder.create_vector(nodes)),
                    spans: Some(builder.create_vector(spans)),
                    metadata: (!metadata.is_empty()).then(|| builder.create_vector(metadata))
                }
            ),
            Self::Retire(chunk) => table!(Retire, RetireArgs { chunk: *chunk }),
            Self::Finish => table!(Finish, FinishArgs {}),
            Self::Abort(reason) => table!(Abort, AbortArgs { reason: text(builder, reason) }),
            Self::Open { label, request } => {
                table!(
                    Open,
                    OpenArgs { label: text(builder, label), request: Some(builder.create_vector(request)) }
                )
            }
            Self::Closing => table!(Closing, ClosingArgs {}),
            Self::Ring => table!(Ring, RingArgs {}),
            Self::Wake => table!(Wake, WakeArgs {}),
        };
        let message = fb::Message::create(
            builder,
            &fb::MessageArgs { body_type: self.kind(), body: Some(body), stream },
        );
        fb::finish_size_prefixed_message_buffer(builder, message);
    }

    /// Decodes a whole frame, with its length prefix. Returns the stream's id and the message.
    pub(crate) fn decode(frame: &[u8]) -> Result<(u64, Self)> {
        if frame.get(8..12) != Some(fb::MESSAGE_IDENTIFIER.as_bytes()) {
            return Err(violation("a frame is not a cuarrow message"));
        }
        let message = fb::size_prefixed_root_as_message(frame).map_err(|cause| {
            violation(format!(
                "a frame is malformed: {}",
                cause.to_string().lines().next().unwrap_or_default()
            ))
        })?;
        Self::from_table(message)
            .map(|body| (message.stream(), body))
            .ok_or_else(|| violation(format!("{:?} is unknown or incomplete", message.body_type())))
    }

    fn from_table(message: fb::Message<'_>) -> Option<Self> {
        let text = |text: Option<&str>| shorten(text.unwrap_or_default()).to_owned();
        let bytes = |bytes: Vector<'_, u8>| Bytes::copy_from_slice(bytes.bytes());
        let ids = |ids: Option<Vector<'_, u64>>| ids.map(Vec::from_iter).unwrap_or_default();
        Some(match message.body_type() {
            fb::Body::Hello => {
                let hello = message.body_as_hello()?;
                let request = hello.request().map(bytes).unwrap_or_default();
                Self::Hello {
                    version: hello.version(),
                    features: hello.features(),
                    label: text(hello.label()),
                    request,
                }
            }
            fb::Body::Progress => {
                let progress = message.body_as_progress()?;
                let released = ids(progress.released());
                let unmapped = ids(progress.unmapped());
                Self::Progress(Progress {
                    delivered: progress.delivered(),
                    mapped: progress.mapped(),
                    released,
                    unmapped,
                })
            }
            fb::Body::Cancel => Self::Cancel(text(message.body_as_cancel()?.reason())),
            fb::Body::Accept => {
                let accept = message.body_as_accept()?;
                let device = accept.device().bytes().try_into().ok()?;
                let schema = bytes(accept.schema());
                let params = StreamParams { device, schema, window: accept.window() };
                Self::Accept { version: accept.version(), features: accept.features(), params }
            }
            fb::Body::Reject => {
                let reject = message.body_as_reject()?;
                let kind = match (reject.not_found(), reject.busy()) {
                    (true, _) => ErrorKind::NotFound,
                    (_, true) => ErrorKind::Busy,
                    _ => ErrorKind::Rejected,
                };
                Self::Reject { reason: text(reject.reason()), kind }
            }
            fb::Body::Chunk => {
                let chunk = message.body_as_chunk()?;
                Self::Chunk(ChunkInfo {
                    id: chunk.id(),
                    region: chunk.region(),
                    region_len: chunk.region_length() as usize,
                    chunk_len: chunk.chunk_length() as usize,
                    slot: chunk.slot() as usize,
                })
            }
            fb::Body::Batch => {
                let batch = message.body_as_batch()?;
                Self::Batch(Description {
                    rows: batch.rows() as usize,
                    nodes: batch.nodes().map(|nodes| nodes.iter().copied().collect()).unwrap_or_default(),
                    spans: batch.spans().map(|spans| spans.iter().copied().collect()).unwrap_or_default(),
                    metadata: batch.metadata().map(bytes).unwrap_or_default(),
                })
            }
            fb::Body::Retire => Self::Retire(message.body_as_retire()?.chunk()),
            fb::Body::Finish => Self::Finish,
            fb::Body::Abort => Self::Abort(text(message.body_as_abort()?.reason())),
            fb::Body::Open => {
                let open = message.body_as_open()?;
                Self::Open {
                    label: text(open.label()),
                    request: open.request().map(bytes).unwrap_or_default(),
                }
            }
            fb::Body::Closing => Self::Closing,
            fb::Body::Ring => Self::Ring,
            fb::Body::Wake => Self::Wake,
            _ => return None,
        })
    }
}

fn text(builder: &mut FlatBufferBuilder<'static>, text: &str) -> Option<WIPOffset<&'static str>> {
    Some(builder.create_string(shorten(text)))
}

/// Cuts `text` to at most [`MAX_TEXT_LEN`] bytes, at a character boundary.
fn shorten(text: &str) -> &str {
    (0..=MAX_TEXT_LEN).rev().find_map(|end| text.get(..end.min(text.len()))).unwrap_or_default()
}
