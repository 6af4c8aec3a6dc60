//! What a receiver does with each of the sender's messages.

use std::os::fd::OwnedFd;

use cuarrow_base::printable;
use cuarrow_memory::{Device, Error, ErrorKind, Result};

use super::stream::Accepted;
use super::{Phase, Receiving};
use crate::protocol::message::{ChunkPlace, Description, Terms};
use crate::protocol::{Descriptors, FIRST_STREAM, Message, VERSION, WIDEST_WINDOW, violation};

/// Whether an error in handling a message is the sender's fault. Any other is this process's, such as a lack of descriptors.
fn is_senders_fault(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::InvalidData | ErrorKind::Protocol)
}

impl Receiving {
    pub(super) fn handle(&mut self, id: u64, message: Message, descriptors: &mut Descriptors) -> Result<()> {
        let aborted = |reason: &str| {
            Error::new(ErrorKind::Aborted, format!("the sender aborted the stream: {}", printable(reason)))
        };
        let stream = self.streams.get(&id).filter(|stream| !stream.has_ended);
        match (message, stream.map(|stream| stream.accepted.is_some())) {
            (Message::Retire(chunk), _) => self.chunks.unmap(chunk).map(|()| self.unmapped.push(chunk))?,
            (Message::Closing, _) if self.has_streams() && self.phase != Phase::Greeting => {
                self.phase = Phase::Closing
            }
            // This is how a sender says why it is about to close the socket.
            (Message::Abort(reason), None) if id == FIRST_STREAM => return Err(aborted(&reason)),
            (message, None) => {
                return Err(violation(format!("it sent {} after the end of the stream", message.name())));
            }
            (Message::Abort(reason), _) => self.end(id, Err(aborted(&reason))),
            (Message::Accept { version, features, terms }, Some(false)) => {
                self.accept(id, version, features, &terms)?
            }
            (Message::Reject { reason, kind }, Some(false)) => {
                let preface =
                    if kind == ErrorKind::NotFound { "" } else { "the sender rejected the request: " };
                self.end(id, Err(Error::new(kind, format!("{preface}{}", printable(&reason)))));
            }
            (other, Some(false)) => return Err(violation(format!("it replied with {}", other.name()))),
            (Message::Chunk(place), _) => self.map(id, place, descriptors.pop_front())?,
            (Message::Batch(description), _) => self.add_batch(id, description)?,
            (Message::Finish, _) => self.end(id, Ok(())),
            (other, _) => return Err(violation(format!("a sender sent {}", other.name()))),
        }
        Ok(())
    }

    fn accept(&mut self, id: u64, version: u32, features: u64, terms: &Terms) -> Result<()> {
        let window = terms.window as usize;
        if version != VERSION || !(1..=WIDEST_WINDOW).contains(&window) {
            return Err(violation(format!("it chose version {version} and a window of {window}")));
        }
        if self.phase == Phase::Greeting {
            self.features &= features;
            self.phase = if self.has_streams() { Phase::Shared } else { Phase::Closing };
        }
        let (shape, device) = (self.schemas.decode(&terms.schema)?, self.find_device(terms.device));
        self.change(id, |stream| stream.accepted = Some(Accepted::new(device.clone().ok(), shape, window)));
        if let Err(error) = device {
            if error.kind() != ErrorKind::DeviceMismatch {
                self.lose_chunks(error.clone());
            }
            self.give_up(id, error);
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

    fn map(&mut self, id: u64, place: ChunkPlace, descriptor: Option<Result<OwnedFd>>) -> Result<()> {
        let descriptor = descriptor.ok_or_else(|| violation("a chunk came with no descriptor"))?;
        let device = self.streams.get(&id).and_then(|stream| stream.accepted.as_ref()?.device.as_ref());
        self.chunks.note(place)?;
        self.chunks_handled += 1;
        match device.map(|device| self.chunks.map(place, device, descriptor?)) {
            Some(Err(error)) if is_senders_fault(&error) => return Err(error),
            Some(Err(error)) => self.lose_chunks(error.context("cannot map the sender's memory")),
            Some(Ok(())) | None => {}
        }
        Ok(())
    }

    /// The sender never passes a chunk twice, so later streams need a new connection. The streams that need no chunk that was
    /// lost go on, and so do the releases.
    fn lose_chunks(&mut self, cause: Error) {
        (self.phase, self.loss) = (Phase::Closing, Some(cause));
    }

    fn add_batch(&mut self, id: u64, description: Description) -> Result<()> {
        let Some(stream) = self.streams.get_mut(&id) else { return Ok(()) };
        match (stream.add(description, &mut self.chunks, &mut self.leases), &self.loss) {
            (Ok(()), _) => {}
            (Err(error), None) if is_senders_fault(&error) => return Err(error),
            (Err(error), loss) => self.give_up(id, loss.clone().unwrap_or(error)),
        }
        Ok(())
    }

    /// Ends one stream with an error of this process's.
    fn give_up(&mut self, id: u64, error: Error) {
        self.cancel(id, &error.to_string());
        self.change(id, |stream| _ = stream.outcome.get_or_insert(Err(error)));
    }
}
