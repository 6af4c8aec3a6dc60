//! Telling an event loop whether a stream's next call would wait.

use std::sync::Arc;

/// Something that an event loop watches.
pub(crate) trait Flag: Send + Sync {
    fn set(&self, is_raised: bool);
}

/// A stream's flag, if the application has asked for one, and whether it is raised.
#[derive(Default)]
pub(super) struct Readiness(Option<(Arc<dyn Flag>, bool)>);

impl Readiness {
    /// Takes a flag that is lowered.
    pub(super) fn with(flag: Arc<dyn Flag>) -> Self {
        Self(Some((flag, false)))
    }

    pub(super) fn is_watched(&self) -> bool {
        self.0.is_some()
    }

    pub(super) fn update(&mut self, is_ready: bool) {
        if let Some((flag, is_raised)) = &mut self.0
            && *is_raised != is_ready
        {
            *is_raised = is_ready;
            flag.set(is_ready);
        }
    }
}
