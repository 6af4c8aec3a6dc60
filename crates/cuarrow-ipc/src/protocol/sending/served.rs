//! What a server's connection has beyond a channel's: requests, feeds, and stopping.

use std::collections::VecDeque;

use bytes::Bytes;
use cuarrow_memory::{Error, Result};

use super::{Feed, Outflow, Sending};
use crate::protocol::{FIRST_STREAM, LONGEST_REQUEST, MOST_STREAMS, Message, violation};

/// What a server must see to, with the connection unlocked.
pub(crate) enum Event {
    Opened {
        stream: u64,
        label: String,
        request: Bytes,
    },
    /// The stream has room for a batch.
    Resume(u64, Feed),
    /// Its stream takes no more batches.
    Discard(Feed),
    /// The stream has ended, and so have its leases.
    Closed(u64),
    /// A request is likely to come soon.
    Expect,
    /// See [`Sending::stop`].
    Stopped,
}

impl Sending {
    /// Makes it a server's connection, whose first event is the first stream's request.
    pub(crate) fn served(self, label: String, request: Bytes) -> Self {
        Self {
            events: Some([Event::Opened { stream: FIRST_STREAM, label, request }].into()),
            unhandled: 1,
            ..self
        }
    }

    pub(crate) fn next_event(&mut self) -> Option<Event> {
        let event = self.events.as_mut()?.pop_front()?;
        self.unhandled -= usize::from(matches!(event, Event::Opened { .. }));
        Some(event)
    }

    /// Keeps a stream's feed, which comes back in an event when there is room for a batch or the stream is over.
    pub(crate) fn park(&mut self, id: u64, feed: Feed) {
        let mut feed = Some(feed);
        self.change(id, |stream, _| stream.parked = feed.take());
        feed.into_iter().for_each(|feed| self.raise(Event::Discard(feed)));
    }

    /// Ends every stream, and tells the receiver to open no more. Leases go on.
    pub(crate) fn stop(&mut self, reason: &Error) {
        self.must_announce_closing = self.has_streams();
        let is_accepted = |(&id, stream): (&u64, &Outflow)| (id, stream.window > 0);
        for (id, is_accepted) in self.streams.iter().map(is_accepted).collect::<Vec<_>>() {
            self.must_announce_closing &= is_accepted || id != FIRST_STREAM;
            self.end(
                id,
                if is_accepted { Message::Abort(reason.to_string()) } else { Message::refusal(reason) },
            );
        }
        self.raise(Event::Stopped);
    }

    /// Wakes the server's thread, unless it has something to do already.
    pub(crate) fn expect_request(&mut self) {
        if self.events.as_ref().is_some_and(VecDeque::is_empty) {
            self.raise(Event::Expect);
        }
    }

    /// Whether any stream still has something to send, now or later.
    pub(crate) fn has_unfinished_streams(&self) -> bool {
        self.streams.values().any(|stream| stream.has_ended().is_ok_and(|has_ended| !has_ended))
    }

    fn raise(&mut self, event: Event) {
        self.events.get_or_insert_default().push_back(event);
    }

    pub(super) fn open(&mut self, stream: u64, label: String, request: Bytes) -> Result<()> {
        if stream <= self.last_opened || self.streams.len() >= MOST_STREAMS {
            return Err(violation(format!("it opened stream {stream} out of turn, or beyond the limit")));
        }
        if request.len() > LONGEST_REQUEST {
            return Err(violation("it sent a request of over 1 MiB"));
        }
        (self.last_opened, self.unhandled) = (stream, self.unhandled + 1);
        self.streams.insert(stream, Outflow::default());
        self.raise(Event::Opened { stream, label, request });
        Ok(())
    }
}
