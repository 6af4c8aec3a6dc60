//! What a receiver does with each of the sender's messages.

use std::os::fd::OwnedFd;

use cuarrow_base::printable;
use cuarrow_memory::{Device, Error, ErrorKind, Result};

use super::stream::Accepted;
use super::{Phase, Receiving};
use crate::protocol::message::{ChunkInfo, Description, StreamParams};
use crate::protocol::{Descriptors, FIRST_STREAM, MAX_WINDOW, Message, VERSION, violation};

/// Whether an error in handling a message is the sender's fault. Other errors arise in this process, as when it has no
/// descriptors left.
fn is_senders_fault(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::InvalidData | ErrorKind::Protocol)
}

impl Receiving {
    pub(super) fn handle(&mut self, id: u64, message: Message, descriptors: &mut Descriptors) -> Result<()> {
        let aborted = |reason: &str| {
            Error::new(ErrorKind::Aborted, format!("the sender aborted the stream: {}", printable(reason)))
        };
        let stream = self.streams.get(&id).filter(|stream| !stream.has_ended);
        // The second value is `None` if the stream is unknown or has ended. Otherwise, it says whether the stream has
        // been accepted.
        match (message, stream.map(|stream| stream.accepted.is_some())) {
            (Message::Retire(chunk), _) => self.chunks.unmap(chunk).map(|()| self.unmapped.push(chunk))?,
            (Message::Closing, _) if self.has_streams() && self.phase != Phase::AwaitingAccept => {
                self.phase = Phase::Closing
            }
            // This is how a sender says why it is about to close the socket.
            (Message::Abort(reason), None) if id == FIRST_STREAM => return Err(aborted(&reason)),
            (message, None) => {
                return Err(violation(format!("it sent {} after the end of the stream", message.name())));
            }
            (Message::Abort(reason), _) => self.end(id, Err(aborted(&reason))),
            (Message::Accept { version, features, params }, Some(false)) => {
                self.accept(id, version, features, &params)?
            }
            (Message::Reject { reason, kind }, Some(false)) => {
                let preface =
                    if kind == ErrorKind::NotFound { "" } else { "the sender rejected the request: " };
                self.end(id, Err(Error::new(kind, format!("{preface}{}", printable(&reason)))));
            }
            (other, Some(false)) => return Err(violation(format!("it replied with {}", other.name()))),
            (Message::Chunk(info), _) => self.map(id, info, descriptors.pop_front())?,
            (Message::Batch(description), _) => self.add_batch(id, description)?,
            (Message::Finish, _) => self.end(id, Ok(())),
            (other, _) => return Err(violation(format!("a sender sent {}", other.name()))),
        }
        Ok(())
    }

    fn accept(&mut self, id: u64, version: u32, features: u64, params: &StreamParams) -> Result<()> {
        let window = params.window as usize;
        if version != VERSION || !(1..=MAX_WINDOW).contains(&window) {
            return Err(violation(format!("it chose version {version} and a window of {window}")));
        }
        if self.phase == Phase::AwaitingAccept {
            self.features &= features;
            self.phase = if self.has_streams() { Phase::Shared } else { Phase::Closing };
        }
        let prepared = self.schemas.decode(&params.schema)?;
        let device = self.find_device(params.device);
        self.change(id, |stream| {
            stream.accepted = Some(Accepted::new(device.clone().ok(), prepared, window))
        });
        if let Err(error) = device {
            if error.kind() != ErrorKind::DeviceMismatch {
                self.record_mapping_error(error.clone());
            }
            self.fail_stream(id, error);
        }
        Ok(())
    }

    fn find_device(&mut self, uuid: [u8; 16]) -> Result<Device> {
        match &self.device {
            Some(known) if known.uuid() == uuid => Ok(known.clone()),
            Some(only) if self.has_fixed_device => Err(Error::new(
                ErrorKind::DeviceMismatch,
                format!("the batches must be on {only} ({})", only.name()),
            )),
            _ => Device::from_uuid(uuid).inspect(|device| self.device = Some(device.clone())),
        }
    }

    fn map(&mut self, id: u64, info: ChunkInfo, descriptor: Option<Result<OwnedFd>>) -> Result<()> {
        let descriptor = descriptor.ok_or_else(|| violation("a chunk came with no descriptor"))?;
        let device = self.streams.get(&id).and_then(|stream| stream.accepted.as_ref()?.device.as_ref());
        self.chunks.register(info)?;
        self.chunks_handled += 1;
        match device.map(|device| self.chunks.map(info, device, descriptor?)) {
            Some(Err(error)) if is_senders_fault(&error) => return Err(error),
            Some(Err(error)) => self.record_mapping_error(error.context("cannot map the sender's memory")),
            Some(Ok(())) | None => {}
        }
        Ok(())
    }

    /// Records that a chunk could not be mapped. The sender never sends a chunk twice, so later streams need a new
    /// connection. Streams that do not need the lost chunk continue, and leases are still released.
    fn record_mapping_error(&mut self, cause: Error) {
        self.phase = Phase::Closing;
        self.mapping_error = Some(cause);
    }

    fn add_batch(&mut self, id: u64, description: Description) -> Result<()> {
        let Some(stream) = self.streams.get_mut(&id) else { return Ok(()) };
        match (stream.add(description, &mut self.chunks, &mut self.leases), &self.mapping_error) {
            (Ok(()), _) => {}
            (Err(error), None) if is_senders_fault(&error) => return Err(error),
            (Err(error), mapping_error) => self.fail_stream(id, mapping_error.clone().unwrap_or(error)),
        }
        Ok(())
    }

    /// Cancels one stream because of an error in this process. The application gets that error.
    fn fail_stream(&mut self, id: u64, error: Error) {
        self.cancel(id, &error.to_string());
        self.change(id, |stream| _ = stream.outcome.get_or_insert(Err(error)));
    }
}
