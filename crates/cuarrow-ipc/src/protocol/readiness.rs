//! Tells an event loop whether the next call on a stream would wait.

use std::sync::Arc;

/// A flag that an event loop polls. It is set while the next call would not wait.
pub(crate) trait ReadyFlag: Send + Sync {
    fn set(&self, is_ready: bool);
}

/// A stream's flag, and the value that it has now.
#[derive(Default)]
pub(super) struct Readiness {
    /// `None` unless the application has asked for a descriptor to poll.
    flag: Option<Arc<dyn ReadyFlag>>,
    is_ready: bool,
}

impl Readiness {
    /// `flag` must not be set yet.
    pub(super) fn with(flag: Arc<dyn ReadyFlag>) -> Self {
        Self { flag: Some(flag), is_ready: false }
    }

    pub(super) fn is_watched(&self) -> bool {
        self.flag.is_some()
    }

    pub(super) fn update(&mut self, is_ready: bool) {
        if let Some(flag) = &self.flag
            && self.is_ready != is_ready
        {
            self.is_ready = is_ready;
            flag.set(is_ready);
        }
    }
}
