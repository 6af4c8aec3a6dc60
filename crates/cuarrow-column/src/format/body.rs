//! Decompressing the buffers of a message's body, and uploading them.

use std::io::{self, Read};
use std::ops::Range;

use arrow_ipc as fb;
use cuarrow_base::{Count, Size};
use cuarrow_memory::transfer::{upload, upload_joined};
use cuarrow_memory::{Buffer, Device, Error, ErrorKind, ExecContext, Resource, Result};

use super::input::Body;
use crate::error::invalid_data;

/// In place of a compressed buffer's size, this value says that the buffer was not compressed.
const NOT_COMPRESSED: i64 = -1;

/// A buffer to load: its position among the message's buffers, and its range of bytes in the body.
pub(super) type WantedBuffer = (usize, Range<usize>);

/// How a message's buffers are compressed. Arrow 0.17 named the codec in the message's custom metadata.
pub(super) fn codec_of(
    message: fb::Message<'_>,
    batch: fb::RecordBatch<'_>,
) -> Result<Option<fb::CompressionType>> {
    use fb::CompressionType as Codec;
    let mut pairs = message
        .custom_metadata()
        .filter(|_| message.version() == fb::MetadataVersion::V4)
        .into_iter()
        .flatten();
    let old =
        pairs.find(|pair| pair.key() == Some("ARROW:experimental_compression")).and_then(|pair| pair.value());
    let new = batch.compression().map(|compression| (compression.method(), compression.codec()));
    match (new, old.map(str::to_ascii_lowercase).as_deref()) {
        (Some((fb::BodyCompressionMethod::BUFFER, codec @ (Codec::LZ4_FRAME | Codec::ZSTD))), _) => {
            Ok(Some(codec))
        }
        (None, Some("lz4" | "lz4_frame")) => Ok(Some(Codec::LZ4_FRAME)),
        (None, Some("zstd")) => Ok(Some(Codec::ZSTD)),
        (None, None | Some("uncompressed")) => Ok(None),
        (Some(new), _) => Err(Error::new(ErrorKind::Unsupported, format!("it is compressed as {new:?}"))),
        (None, Some(old)) => {
            Err(Error::new(ErrorKind::Unsupported, format!("it is compressed with {old:?}")))
        }
    }
}

/// Returns the wanted buffers on the device, as slices of one allocation. `has_all_columns` says that no column is
/// being skipped.
pub(super) fn load(
    body: Body<'_>,
    wanted: &[WantedBuffer],
    has_all_columns: bool,
    compression: Option<fb::CompressionType>,
    ctx: &ExecContext,
    out: &Resource,
) -> Result<Vec<Buffer>> {
    let slices =
        |whole: &Buffer| wanted.iter().map(|(_, bytes)| whole.slice(bytes.start, bytes.len())).collect();
    match (body, compression) {
        (Body::Device(whole), None) => slices(&whole),
        (Body::Device(_), Some(compression)) => Err(Error::new(
            ErrorKind::Unsupported,
            format!(
                "it is compressed with {compression:?}, which only the host can undo: read it from there"
            ),
        )),
        (Body::Host(body), None) if has_all_columns => slices(&upload(&[body], ctx, out)?[0]),
        (Body::Host(body), None) => {
            upload_joined(&wanted.iter().map(|(_, bytes)| &body[bytes.clone()]).collect::<Vec<_>>(), ctx, out)
        }
        (Body::Host(body), Some(compression)) => {
            let mut decompressor = Decompressor::new(compression, ctx.device(), out);
            let decompress = |(index, bytes): &WantedBuffer| {
                decompressor
                    .add(&body[bytes.clone()])
                    .map_err(|error| error.context(format!("buffer {index}")))
            };
            let places = wanted.iter().map(decompress).collect::<Result<Vec<_>>>()?;
            upload_joined(
                &places.into_iter().map(|place| &decompressor.bytes[place]).collect::<Vec<_>>(),
                ctx,
                out,
            )
        }
    }
}

/// Decompresses buffers, one after another.
struct Decompressor {
    /// None for LZ4.
    zstd: Option<zstd::zstd_safe::DCtx<'static>>,
    bytes: Vec<u8>,
    /// The most bytes that could be uploaded afterwards.
    max_bytes: usize,
}

impl Decompressor {
    fn new(codec: fb::CompressionType, device: &Device, out: &Resource) -> Self {
        let zstd = (codec == fb::CompressionType::ZSTD).then(zstd::zstd_safe::DCtx::create);
        let limit = out.report().and_then(|report| report.limit_bytes);
        Self { zstd, bytes: Vec::new(), max_bytes: limit.unwrap_or(usize::MAX).min(device.total_memory()) }
    }

    /// Decompresses a buffer, and returns its range in `bytes`. Memory grows with the bytes that come out, not with the
    /// size that the buffer claims.
    fn add(&mut self, buffer: &[u8]) -> Result<Range<usize>> {
        let start = self.bytes.len();
        let (claimed, compressed) = match buffer.split_first_chunk() {
            Some((claimed, compressed)) => (i64::from_le_bytes(*claimed), compressed),
            None if buffer.is_empty() => (0, buffer),
            None => return Err(invalid_data("it is too short to state its size")),
        };
        if claimed == NOT_COMPRESSED {
            self.bytes.extend_from_slice(compressed);
        } else if claimed != 0 {
            let claimed = usize::try_from(claimed)
                .map_err(|_| invalid_data(format!("it claims to hold {claimed} bytes")))?;
            if claimed > self.max_bytes.saturating_sub(start) {
                let message = format!(
                    "it claims to hold {}, and the batch has room for {}",
                    Size(claimed),
                    Size(self.max_bytes)
                );
                return Err(Error::new(ErrorKind::OutOfMemory, message));
            }
            // Most Zstandard frames state their size, which reveals a false claim before anything is decompressed.
            let stated =
                self.zstd.as_ref().and_then(|_| zstd::zstd_safe::get_frame_content_size(compressed).ok()?);
            let is_one_frame =
                || zstd::zstd_safe::find_frame_compressed_size(compressed) == Ok(compressed.len());
            if let Some(stated) = stated.filter(|&stated| stated != claimed as u64 && is_one_frame()) {
                return Err(invalid_data(format!(
                    "it claims to hold {} bytes, and holds {}",
                    Count(claimed),
                    Count(stated as usize)
                )));
            }
            let found =
                self.decompress(compressed, claimed as u64 + 1).map_err(|cause| match cause.kind() {
                    io::ErrorKind::OutOfMemory => {
                        Error::new(ErrorKind::OutOfMemory, "the host cannot hold it")
                    }
                    _ => invalid_data("it cannot be decompressed").with_source(cause),
                })?;
            if found != claimed {
                let found = if found > claimed { "more".into() } else { Count(found).to_string() };
                return Err(invalid_data(format!(
                    "it claims to hold {} bytes, and holds {found}",
                    Count(claimed)
                )));
            }
        }
        Ok(start..self.bytes.len())
    }

    fn decompress(&mut self, compressed: &[u8], max_bytes: u64) -> io::Result<usize> {
        match &mut self.zstd {
            Some(context) => {
                zstd::Decoder::with_context(compressed, context).take(max_bytes).read_to_end(&mut self.bytes)
            }
            None => {
                lz4_flex::frame::FrameDecoder::new(compressed).take(max_bytes).read_to_end(&mut self.bytes)
            }
        }
    }
}
