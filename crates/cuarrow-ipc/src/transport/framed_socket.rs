//! Frames and descriptors over a Unix stream socket. No read or write blocks.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use cuarrow_base::Size;
use cuarrow_memory::{Error, ErrorKind, IoContext, Result};
use flatbuffers::FlatBufferBuilder;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown,
};

use smallvec::SmallVec;

use super::{CloseOnFork, Deadline, poll};
use crate::protocol::{Descriptors, Envelope, FIRST_STREAM, Message, ReadLimits, violation};

const MIN_INBOX_LEN: usize = 16 << 10;
/// How long to wait before writing again when the user has too many descriptors in flight. No event reports the end of
/// that.
pub(super) const THROTTLE_DELAY: std::time::Duration = std::time::Duration::from_millis(1);

pub(crate) struct FramedSocket {
    /// Shared, so that a thread can poll it with no lock held.
    fd: Arc<CloseOnFork>,
    limits: ReadLimits,
    /// `inbox[start..end]` has been read but not yet decoded.
    inbox: Vec<u8>,
    start: usize,
    end: usize,
    pub(crate) descriptors: Descriptors,
    /// The frame being written, of which the last `unwritten` bytes are left.
    outbox: FlatBufferBuilder<'static>,
    unwritten: usize,
    /// Up to two descriptors to send with the frame's first byte.
    pub(crate) attachments: SmallVec<[OwnedFd; 2]>,
    /// Whether the last write failed because the user has too many descriptors in flight.
    is_throttled: bool,
    /// How many frames have been decoded.
    pub(super) frames_read: u64,
    /// How many frames this end has started to write.
    pub(super) frames_started: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReadOutcome {
    /// Bytes arrived, and more may be waiting.
    More,
    /// Nothing more is waiting.
    Drained,
    Closed,
}

impl FramedSocket {
    pub(crate) fn new(socket: OwnedFd, limits: ReadLimits) -> Self {
        Self {
            fd: Arc::new(CloseOnFork::new(socket)),
            limits,
            inbox: Vec::new(),
            start: 0,
            end: 0,
            descriptors: Descriptors::new(),
            outbox: FlatBufferBuilder::new(),
            unwritten: 0,
            attachments: SmallVec::new(),
            is_throttled: false,
            frames_read: 0,
            frames_started: 0,
        }
    }

    pub(crate) fn fd(&self) -> &Arc<CloseOnFork> {
        &self.fd
    }

    /// Reads once. Decode every whole frame before reading again, so that memory stays bounded.
    pub(crate) fn read(&mut self) -> Result<ReadOutcome> {
        self.make_room();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(4))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let room = self.inbox.len() - self.end;
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        let read = match net::recvmsg(
            &self.fd,
            &mut [IoSliceMut::new(&mut self.inbox[self.end..])],
            &mut control,
            flags,
        ) {
            Err(Errno::AGAIN) => return Ok(ReadOutcome::Drained),
            Err(Errno::INTR) => return Ok(ReadOutcome::More),
            // The peer closed the socket without reading everything. All that it sent has been read by now.
            Err(Errno::CONNRESET) => return Ok(ReadOutcome::Closed),
            read => read.io_context("cannot read from the socket")?,
        };
        let before = self.descriptors.len();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                self.descriptors.extend(descriptors.map(Ok));
            }
        }
        if read.flags.contains(ReturnFlags::CTRUNC) {
            let message = "a descriptor was lost on the way: this process may have too many files open";
            self.descriptors.push_back(Err(Error::new(ErrorKind::Io, message)));
        }
        if self.descriptors.len() > self.limits.descriptors {
            return Err(violation("it sent descriptors that no message carries"));
        }
        self.end += read.bytes;
        // The kernel ends a read at each descriptor.
        Ok(match read.bytes {
            0 => ReadOutcome::Closed,
            bytes if bytes == room || self.descriptors.len() > before => ReadOutcome::More,
            _ => ReadOutcome::Drained,
        })
    }

    pub(super) fn has_whole_frame(&self) -> bool {
        let unread = self.inbox[self.start..self.end].split_first_chunk();
        unread.is_some_and(|(len, rest)| rest.len() >= u32::from_le_bytes(*len) as usize)
    }

    /// Decodes the next frame that has been read in full. Returns its stream's id and its message.
    pub(crate) fn decode(&mut self) -> Result<Option<(u64, Message)>> {
        let unread = &self.inbox[self.start..self.end];
        let Some(prefix) = unread.first_chunk() else { return Ok(None) };
        let len = u32::from_le_bytes(*prefix) as usize;
        if len > self.limits.frame_len {
            return Err(violation(format!(
                "a frame of {} is over the limit of {}",
                Size(len),
                Size(self.limits.frame_len)
            )));
        }
        let Some(frame) = unread.get(..prefix.len() + len) else { return Ok(None) };
        self.start += frame.len();
        self.frames_read += 1;
        Message::decode(frame).map(Some)
    }

    /// Makes room for a read. The inbox grows with the bytes that arrive, and not with the length that a frame claims.
    fn make_room(&mut self) {
        if self.start > 0 {
            self.inbox.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        if self.end == self.inbox.len() {
            self.inbox.resize(MIN_INBOX_LEN.max(2 * self.end), 0);
        }
    }

    /// Starts writing a frame. The previous frame must have been flushed.
    pub(crate) fn start(&mut self, Envelope { stream, message, descriptor }: Envelope) {
        self.encode(stream, &message);
        self.start_encoded(descriptor);
    }

    /// The first half of [`Self::start`]: encodes a frame, which the caller may then put in the ring instead.
    pub(super) fn encode(&mut self, stream: u64, message: &Message) -> &[u8] {
        message.encode(stream, &mut self.outbox);
        self.outbox.finished_data()
    }

    /// The second half of [`Self::start`].
    pub(super) fn start_encoded(&mut self, descriptor: Option<OwnedFd>) {
        self.unwritten = self.outbox.finished_data().len();
        self.attachments = descriptor.into_iter().collect();
        self.frames_started += 1;
    }

    /// Writes as much of the frame as the socket will take. Returns whether the whole frame has been written.
    #[inline]
    pub(crate) fn flush(&mut self) -> Result<bool> {
        self.is_throttled = false;
        while self.unwritten > 0 {
            let frame = self.outbox.finished_data();
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
            let attachments: SmallVec<[_; 2]> = self.attachments.iter().map(AsFd::as_fd).collect();
            let mut control = SendAncillaryBuffer::new(&mut space);
            if !attachments.is_empty() {
                control.push(SendAncillaryMessage::ScmRights(&attachments));
            }
            let rest = [IoSlice::new(&frame[frame.len() - self.unwritten..])];
            let written =
                net::sendmsg(&self.fd, &rest, &mut control, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            drop(attachments);
            match written {
                Err(Errno::INTR) => {}
                Err(errno @ (Errno::AGAIN | Errno::TOOMANYREFS)) => {
                    self.is_throttled = errno == Errno::TOOMANYREFS;
                    return Ok(false);
                }
                Err(Errno::PIPE | Errno::CONNRESET) => {
                    return Err(Error::new(ErrorKind::Disconnected, "the peer has closed the connection"));
                }
                written => {
                    self.unwritten -= written.io_context("cannot write to the socket")?;
                    self.attachments.clear();
                }
            }
        }
        Ok(true)
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.unwritten == 0
    }

    /// Whether to call [`Self::flush`] again after [`THROTTLE_DELAY`], instead of when the socket is writable.
    pub(super) fn is_throttled(&self) -> bool {
        self.is_throttled
    }

    /// Returns the next message if it has arrived. Only the handshake uses this.
    pub(crate) fn try_receive(&mut self) -> Result<Option<Message>> {
        let mut read = ReadOutcome::More;
        loop {
            match (self.decode()?, read) {
                (None, ReadOutcome::More) => read = self.read()?,
                (None, ReadOutcome::Closed) => {
                    return Err(Error::new(
                        ErrorKind::Disconnected,
                        "the peer closed the connection before it was open",
                    ));
                }
                (message, _) => return Ok(message.map(|(_, message)| message)),
            }
        }
    }

    /// Waits for the next message. Only the handshake uses this.
    pub(crate) fn receive(&mut self, deadline: Deadline, awaited: &str) -> Result<Message> {
        loop {
            if let Some(message) = self.try_receive()? {
                return Ok(message);
            }
            poll(&mut [PollFd::new(&self.fd, PollFlags::IN)], deadline.remaining(awaited)?)?;
        }
    }

    /// Sends a message that says why the connection is closing, if that can be done without waiting.
    pub(crate) fn send_last(&mut self, message: Message) {
        if self.is_flushed() {
            self.start(Envelope::new(FIRST_STREAM, message));
            let _ = self.flush();
        }
    }

    /// Closes the socket, even if a thread is polling it or a child has inherited it.
    pub(super) fn close(self) {
        let _ = net::shutdown(&self.fd, Shutdown::Both);
    }
}
