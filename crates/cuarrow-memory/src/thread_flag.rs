//! A flag that is set on one thread for the duration of a call.

use std::cell::Cell;
use std::thread::LocalKey;

/// Runs `work` with the thread-local `flag` set. Afterwards the flag has its previous value, even if `work`
/// panics.
pub(crate) fn with_flag_set<T>(flag: &'static LocalKey<Cell<bool>>, work: impl FnOnce() -> T) -> T {
    struct Restore(&'static LocalKey<Cell<bool>>, bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            self.0.set(self.1);
        }
    }
    let _restore = Restore(flag, flag.replace(true));
    work()
}

#[cfg(test)]
mod tests {
    use std::panic;

    use super::*;

    #[test]
    fn the_flag_is_restored_after_nested_calls_and_panics() {
        thread_local!(static FLAG: Cell<bool> = const { Cell::new(false) });
        with_flag_set(&FLAG, || {
            with_flag_set(&FLAG, || ());
            assert!(FLAG.get());
        });
        assert!(!FLAG.get());
        panic::catch_unwind(|| with_flag_set(&FLAG, || panic::resume_unwind(Box::new(())))).unwrap_err();
        assert!(!FLAG.get());
    }
}
