//! The background thread that gives the pools' idle memory back to the driver.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use cuarrow_base::{Condvar, Mutex, PerProcess};

use super::memory::PoolMemory;
use crate::error::log_on_error;
use crate::stream::Stream;
use crate::suballocator::Suballocator;

/// The time between two checks of the pools. While no pool holds more than its initial size, the thread
/// sleeps until one grows.
const INTERVAL: Duration = Duration::from_millis(250);

static MONITOR: PerProcess<IdleMonitor> = PerProcess::new();

#[derive(Default)]
struct IdleMonitor {
    state: Mutex<State>,
    grown: Condvar,
}

#[derive(Default)]
struct State {
    pools: Vec<MonitoredPool>,
    has_grown: bool,
    is_started: bool,
}

#[derive(Clone)]
struct MonitoredPool {
    pool: Weak<Suballocator<Stream, PoolMemory>>,
    idle_time: Duration,
    kept_bytes: usize,
}

/// Registers a pool with the thread. Memory that stays empty for `idle_time` is then released, down to the
/// size that the pool has now.
pub(super) fn register(pool: &Arc<Suballocator<Stream, PoolMemory>>, idle_time: Duration) {
    let monitored =
        MonitoredPool { pool: Arc::downgrade(pool), idle_time, kept_bytes: pool.backing.usable_bytes() };
    let pools = &mut MONITOR.get().state.lock().pools;
    if pools.len() == pools.capacity() {
        pools.retain(|monitored| monitored.pool.strong_count() > 0);
    }
    pools.push(monitored);
}

/// Wakes the thread, or starts it. If it cannot be started, the next growth tries again.
pub(super) fn notice_growth() {
    let monitor = MONITOR.get();
    let mut state = monitor.state.lock();
    if !state.is_started {
        state.is_started = thread::Builder::new().name("cuarrow-idle".into()).spawn(|| monitor.run()).is_ok();
    }
    if !std::mem::replace(&mut state.has_grown, true) {
        monitor.grown.notify_one();
    }
}

impl IdleMonitor {
    fn run(&self) {
        crate::backend::mark_background_thread();
        loop {
            thread::sleep(INTERVAL);
            let mut state = self.state.lock();
            state.has_grown = false;
            state.pools.retain(|monitored| monitored.pool.strong_count() > 0);
            let pools = state.pools.clone();
            drop(state);
            if pools.iter().filter(|pool| pool.release_idle_memory()).count() == 0 {
                let mut state = self.state.lock();
                while !state.has_grown {
                    state = self.grown.wait(state, None);
                }
            }
        }
    }
}

impl MonitoredPool {
    /// Releases the pool's idle memory. Returns whether the pool held more than `kept_bytes`, and so needs
    /// another check.
    fn release_idle_memory(&self) -> bool {
        let Some(pool) = self.pool.upgrade() else { return false };
        let excess = pool.backing.usable_bytes().saturating_sub(self.kept_bytes);
        if excess > 0 {
            log_on_error(pool.release_idle_memory(self.idle_time, excess));
        }
        excess > 0
    }
}
