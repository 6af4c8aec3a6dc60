//! Messages, and their FlatBuffers encoding.

use bytes::Bytes;
use cuarrow_memory::{Error, ErrorKind, Result};
use flatbuffers::{FlatBufferBuilder, Vector, WIPOffset};

use super::channel_generated::cuarrow::channel as fb;
use super::{LONGEST_TEXT, violation};

pub(crate) type Node = fb::Node;
pub(crate) type Span = fb::Span;

/// `format/channel.fbs` says what each means.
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
        terms: Terms,
    },
    /// Its kind is `NotFound`, `Busy` or `Rejected`.
    Reject {
        reason: String,
        kind: ErrorKind,
    },
    Chunk(ChunkPlace),
    Batch(Description),
    Retire(u64),
    Finish,
    Abort(String),
    Closing,
    Ring,
    Wake,
}

/// What a sender says of a stream that it accepts.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Terms {
    pub(crate) device: [u8; 16],
    pub(crate) schema: Bytes,
    pub(crate) window: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Progress {
    pub(crate) delivered: u64,
    pub(crate) mapped: u64,
    pub(crate) released: Vec<u64>,
    pub(crate) unmapped: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ChunkPlace {
    pub(crate) id: u64,
    pub(crate) region: u64,
    pub(crate) region_len: usize,
    pub(crate) chunk_len: usize,
    pub(crate) slot: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Description {
    pub(crate) rows: usize,
    pub(crate) nodes: Vec<Node>,
    pub(crate) spans: Vec<Span>,
    pub(crate) metadata: Bytes,
}

impl Description {
    /// At least the length of its frame.
    pub(crate) fn encoded_len(&self) -> usize {
        size_of_val(&self.nodes[..]) + size_of_val(&self.spans[..]) + self.metadata.len() + 256
    }
}

impl Message {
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

    /// Leaves the whole frame, with its length in front, as the builder's finished data.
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
            Self::Accept { version, features, terms: Terms { device, schema, window } } => table!(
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
            Self::Chunk(place) => table!(
                Chunk,
                ChunkArgs {
                    id: place.id,
                    region: place.region,
                    region_length: place.region_len as u64,
                    chunk_length: place.chunk_len as u64,
                    slot: place.slot as u64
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

    /// Reads a whole frame, with its length in front. Returns its stream too.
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
                let (released, unmapped) = (ids(progress.released()), ids(progress.unmapped()));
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
                let (device, schema) = (accept.device().bytes().try_into().ok()?, bytes(accept.schema()));
                let terms = Terms { device, schema, window: accept.window() };
                Self::Accept { version: accept.version(), features: accept.features(), terms }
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
                Self::Chunk(ChunkPlace {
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

fn shorten(text: &str) -> &str {
    (0..=LONGEST_TEXT).rev().find_map(|end| text.get(..end.min(text.len()))).unwrap_or_default()
}
