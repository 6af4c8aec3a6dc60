//! Both ends of a channel for tokio.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use cuarrow_column::DeviceRecordBatch;
use cuarrow_memory::{Error, ErrorKind, IoContext, Result};
use futures_core::Stream;
use futures_sink::Sink;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::{JoinHandle, spawn_blocking};

use crate::receiver::Receiver;
use crate::sender::Sender;

const CANNOT_WATCH: &str = "cannot watch the channel";

fn watch(flag: BorrowedFd<'_>) -> Result<AsyncFd<OwnedFd>> {
    if let Err(cause) = tokio::runtime::Handle::try_current() {
        return Err(Error::new(ErrorKind::InvalidArgument, CANNOT_WATCH).with_source(cause));
    }
    let flag = flag.try_clone_to_owned().io_context(CANNOT_WATCH)?;
    // SAFETY: an `OwnedFd` keeps its one descriptor open until it is dropped.
    unsafe { AsyncFd::register_with_interest(flag, Interest::READABLE) }.io_context(CANNOT_WATCH)
}

/// A [`Receiver`] as a `Stream`. It yields the batches, and then one error if the sender did not finish cleanly.
///
/// A task that stops waiting loses no batch. Limit a wait with tokio's own timeouts.
#[derive(Debug)]
pub struct AsyncReceiver {
    receiver: Receiver,
    flag: AsyncFd<OwnedFd>,
}

impl Receiver {
    /// Converts this receiver to an async `Stream` on the current tokio runtime. Fails outside a runtime. Needs the
    /// feature `tokio`.
    pub fn into_stream(mut self) -> Result<AsyncReceiver> {
        self.set_timeout(Some(Duration::ZERO));
        Ok(AsyncReceiver { flag: watch(self.poll_fd()?)?, receiver: self })
    }
}

impl AsyncReceiver {
    /// The receiver, for its schema and the last batch's metadata.
    pub fn get_ref(&self) -> &Receiver {
        &self.receiver
    }
}

impl Stream for AsyncReceiver {
    type Item = Result<DeviceRecordBatch>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { receiver, flag } = self.get_mut();
        loop {
            let mut raised = ready!(flag.poll_read_ready(context)).io_context(CANNOT_WATCH)?;
            match receiver.next() {
                Some(Err(error)) if error.kind() == ErrorKind::TimedOut => raised.clear_ready(),
                next => return Poll::Ready(next),
            }
        }
    }
}

/// A [`Sender`] as a `Sink`, which is ready while the window has room.
///
/// Closing the sink [finishes](Sender::finish) the stream. Dropping it without closing it aborts the stream.
#[derive(Debug)]
pub struct AsyncSender {
    state: State,
    flag: AsyncFd<OwnedFd>,
}

#[derive(Debug)]
enum State {
    Open(Sender),
    Finishing(JoinHandle<Result<()>>),
    Finished(Result<()>),
}

impl Sender {
    /// Converts this sender to an async `Sink` on the current tokio runtime. Fails outside a runtime. Needs the feature
    /// `tokio`.
    pub fn into_sink(self) -> Result<AsyncSender> {
        Ok(AsyncSender { flag: watch(self.poll_fd()?)?, state: State::Open(self) })
    }
}

impl State {
    fn sender(&mut self) -> Result<&mut Sender> {
        match self {
            Self::Open(sender) => Ok(sender),
            _ => Err(Error::new(ErrorKind::InvalidArgument, "the sender is closed")),
        }
    }
}

impl Sink<DeviceRecordBatch> for AsyncSender {
    type Error = Error;

    fn poll_ready(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { state, flag } = self.get_mut();
        let sender = state.sender()?;
        loop {
            let mut raised = ready!(flag.poll_read_ready(context)).io_context(CANNOT_WATCH)?;
            if sender.is_ready()? {
                return Poll::Ready(Ok(()));
            }
            raised.clear_ready();
        }
    }

    fn start_send(self: Pin<&mut Self>, batch: DeviceRecordBatch) -> Result<()> {
        self.get_mut().state.sender()?.send(&batch).map(drop)
    }

    /// There is nothing to flush: the link's background thread sends each queued batch.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let state = &mut self.get_mut().state;
        loop {
            *state = match std::mem::replace(state, State::Finished(Ok(()))) {
                State::Open(sender) => State::Finishing(spawn_blocking(|| sender.finish())),
                State::Finishing(mut task) => match Pin::new(&mut task).poll(context) {
                    Poll::Ready(joined) => State::Finished(
                        joined.io_context("cannot finish the stream").and_then(|outcome| outcome),
                    ),
                    Poll::Pending => {
                        *state = State::Finishing(task);
                        return Poll::Pending;
                    }
                },
                State::Finished(outcome) => {
                    *state = State::Finished(outcome.clone());
                    return Poll::Ready(outcome);
                }
            };
        }
    }
}
