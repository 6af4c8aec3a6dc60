//! What a server's connection adds to a plain channel: requests for more streams, batch sources, and stopping.

use std::collections::VecDeque;

use bytes::Bytes;
use cuarrow_memory::{Error, Result};

use super::{BatchSource, Sending, SendingStream};
use crate::protocol::{FIRST_STREAM, MAX_REQUEST_LEN, MAX_STREAMS, Message, violation};

/// Something that a server must handle, while the link is unlocked.
pub(crate) enum ServerEvent {
    /// The receiver has asked for a stream.
    Opened { stream: u64, label: String, request: Bytes },
    /// The stream's window has room, so its source should give the next batch.
    Resume(u64, BatchSource),
    /// The source's stream takes no more batches, so the source should be dropped.
    Discard(BatchSource),
    /// The stream has ended, and so have its leases.
    Closed(u64),
    /// A request is likely to come soon.
    RequestExpected,
    /// See [`Sending::stop`].
    Stopped,
}

impl Sending {
    /// Makes this a server's connection. Its first event is the request for the first stream.
    pub(crate) fn served(self, label: String, request: Bytes) -> Self {
        Self {
            events: Some([ServerEvent::Opened { stream: FIRST_STREAM, label, request }].into()),
            unhandled_requests: 1,
            ..self
        }
    }

    pub(crate) fn next_event(&mut self) -> Option<ServerEvent> {
        let event = self.events.as_mut()?.pop_front()?;
        self.unhandled_requests -= usize::from(matches!(event, ServerEvent::Opened { .. }));
        Some(event)
    }

    /// Stores a stream's source. An event returns it when the window has room for a batch, or when the stream is over.
    pub(crate) fn store_source(&mut self, id: u64, source: BatchSource) {
        let mut source = Some(source);
        self.change(id, |stream, _| stream.idle_source = source.take());
        source.into_iter().for_each(|source| self.push_event(ServerEvent::Discard(source)));
    }

    /// Ends every stream, and tells the receiver to open no more. Existing leases continue.
    pub(crate) fn stop(&mut self, reason: &Error) {
        self.must_announce_closing = self.has_streams();
        let is_accepted = |(&id, stream): (&u64, &SendingStream)| (id, stream.window > 0);
        for (id, is_accepted) in self.streams.iter().map(is_accepted).collect::<Vec<_>>() {
            self.must_announce_closing &= is_accepted || id != FIRST_STREAM;
            self.end(
                id,
                if is_accepted { Message::Abort(reason.to_string()) } else { Message::refusal(reason) },
            );
        }
        self.push_event(ServerEvent::Stopped);
    }

    /// Wakes the server's thread, unless it already has an event to handle.
    pub(crate) fn expect_request(&mut self) {
        if self.events.as_ref().is_some_and(VecDeque::is_empty) {
            self.push_event(ServerEvent::RequestExpected);
        }
    }

    /// Whether any stream still has something to send, now or later.
    pub(crate) fn has_unfinished_streams(&self) -> bool {
        self.streams.values().any(|stream| stream.has_ended().is_ok_and(|has_ended| !has_ended))
    }

    fn push_event(&mut self, event: ServerEvent) {
        self.events.get_or_insert_default().push_back(event);
    }

    pub(super) fn open(&mut self, stream: u64, label: String, request: Bytes) -> Result<()> {
        if stream <= self.last_opened || self.streams.len() >= MAX_STREAMS {
            return Err(violation(format!("it opened stream {stream} out of turn, or beyond the limit")));
        }
        if request.len() > MAX_REQUEST_LEN {
            return Err(violation("it sent a request of over 1 MiB"));
        }
        self.last_opened = stream;
        self.unhandled_requests += 1;
        self.streams.insert(stream, SendingStream::default());
        self.push_event(ServerEvent::Opened { stream, label, request });
        Ok(())
    }
}
