//! Running a log of allocations against a resource.

use std::alloc::Layout;
use std::collections::HashMap;
use std::io::Read;
use std::time::{Duration, Instant};

use super::{Action, DAY, HEADER, Record};
use crate::allocation::{ALIGNMENT, Allocation};
use crate::error::{Error, ErrorKind, IoContext, Result, log_on_error};
use crate::resource::Resource;
use crate::stream::Stream;

const MAX_LINE_LEN: u64 = 1 << 16;
/// A replay creates at most this many streams. If the log has more, several of them share one.
const MAX_STREAMS: usize = 256;

/// An allocation log that has been parsed and checked, and can be replayed against any resource. The log may
/// come from [`Logging`](crate::Logging) or from RMM.
#[derive(Debug, Default)]
pub struct ReplayLog {
    steps: Vec<Step>,
    slots: usize,
    streams: usize,
    /// How many allocations the log makes.
    pub allocations: usize,
    /// How many of those allocations the log frees.
    pub frees: usize,
    /// How many lines are not replayed: failed allocations, and frees of memory that the log did not
    /// allocate.
    pub skipped: usize,
    /// The most bytes that are live at once.
    pub peak_bytes: usize,
    /// The bytes that the log never frees.
    pub leaked_bytes: usize,
}

#[derive(Debug)]
struct Step {
    line: usize,
    /// The time since the log's first line.
    time: Duration,
    /// Where the allocation is kept while it is live.
    slot: usize,
    stream: usize,
    /// `None` frees the slot.
    layout: Option<Layout>,
}

/// A resource's usage after one step of a replay.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReplaySample {
    /// The time from the log's first line to this step's line.
    pub time: Duration,
    /// The bytes asked for and not yet freed.
    pub live_bytes: usize,
    /// The bytes that the resource holds.
    pub reserved_bytes: usize,
}

impl ReplayLog {
    /// How many streams the log uses, up to 256.
    pub fn streams(&self) -> usize {
        self.streams
    }

    /// Reads a whole log. Its columns are found by their names, and any others are ignored.
    ///
    /// Fails with [`ErrorKind::InvalidData`], naming the line, if the log is malformed or allocates an
    /// address that is live.
    pub fn read(log: impl Read) -> Result<Self> {
        let mut lines = csv::ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .trim(csv::Trim::All)
            .from_reader(log.take(MAX_LINE_LEN));
        let (mut reader, mut fields, mut columns) = (Reader::default(), csv::StringRecord::new(), None);
        let malformed = |line, why: &str| Error::new(ErrorKind::InvalidData, format!("line {line}: {why}"));
        let no_header =
            |line| malformed(line, &format!("a log is UTF-8 CSV with commas, and starts with {HEADER}"));
        loop {
            lines.get_mut().set_limit(MAX_LINE_LEN);
            let read = lines.read_record(&mut fields);
            let line = fields.position().map_or(1, |position| position.line() as usize);
            match (read, &columns) {
                _ if lines.get_ref().limit() == 0 => return Err(malformed(line, "it is too long")),
                (Err(cause), _) if cause.is_io_error() => {
                    return Err(cause).io_context(format_args!("line {line}"));
                }
                (Err(_) | Ok(false), None) => return Err(no_header(line)),
                (Err(_), Some(_)) => return Err(malformed(line, "it is not UTF-8")),
                (Ok(false), Some(_)) => return Ok(reader.script),
                (Ok(true), _) if fields.iter().all(str::is_empty) => {}
                (Ok(true), None) => columns = Some(find_columns(&fields).ok_or_else(|| no_header(line))?),
                (Ok(true), Some(columns)) if columns.iter().any(|&column| column >= fields.len()) => {
                    return Err(malformed(
                        line,
                        &format!("it has {} fields, not the six of {HEADER}", fields.len()),
                    ));
                }
                (Ok(true), Some(columns)) => Record::parse(columns.map(|column| &fields[column]))
                    .and_then(|record| reader.add(line, &record))
                    .map_err(|why| malformed(line, &why))?,
            }
        }
    }

    /// Replays the log in order on this thread, and returns how long that took. `observe` is called after
    /// each step, and its time is included.
    ///
    /// Fails, naming the log's line, if `resource` refuses an allocation. Whatever is still live at the end
    /// is freed, after an error too.
    pub fn run(
        &self,
        resource: &Resource,
        mut observe: Option<&mut dyn FnMut(ReplaySample)>,
    ) -> Result<Duration> {
        let streams = (0..self.streams).map(|_| Stream::new(resource.device())).collect::<Result<_>>()?;
        let mut replay =
            Replay { resource, streams, slots: (0..self.slots).map(|_| None).collect(), live_bytes: 0 };
        let start = Instant::now();
        for step in &self.steps {
            replay.run_step(step).map_err(|error| error.context(format_args!("line {}", step.line)))?;
            if let Some(observe) = &mut observe {
                let reserved_bytes = resource.report().map_or(0, |report| report.reserved_bytes);
                observe(ReplaySample { time: step.time, live_bytes: replay.live_bytes, reserved_bytes });
            }
        }
        Ok(start.elapsed())
    }
}

/// The position in a log's first line of each name in [`HEADER`].
fn find_columns(names: &csv::StringRecord) -> Option<[usize; 6]> {
    let find = |wanted| names.iter().position(|name| name.eq_ignore_ascii_case(wanted));
    HEADER.split(',').map(find).collect::<Option<Vec<_>>>()?.try_into().ok()
}

/// Builds a [`ReplayLog`], replacing the log's pointers and streams with small indices.
#[derive(Default)]
struct Reader {
    script: ReplayLog,
    /// The slot and size at each live pointer.
    live: HashMap<usize, (usize, usize)>,
    free_slots: Vec<usize>,
    streams: HashMap<usize, usize>,
    /// The latest time of day so far, and how long after the first line it was.
    latest_time: Option<(Duration, Duration)>,
}

impl Reader {
    fn add(&mut self, line: usize, record: &Record) -> Result<(), String> {
        let (time, script) = (self.elapsed(record.time), &mut self.script);
        let (slot, layout) = match (record.action, self.live.contains_key(&record.pointer)) {
            // RMM logs empty requests, all with a null pointer.
            (Action::Allocate, _) if record.size == 0 => return Ok(()),
            (Action::Free, _) if record.size == 0 && record.pointer == 0 => return Ok(()),
            (Action::Allocate, true) => {
                return Err(format!("{:#x} is allocated while it is live", record.pointer));
            }
            (Action::Allocate, false) => {
                let too_large = || format!("{} bytes are more than any address space holds", record.size);
                let layout = Layout::from_size_align(record.size, ALIGNMENT).map_err(|_| too_large())?;
                let slot = self.free_slots.pop().unwrap_or(self.live.len());
                self.live.insert(record.pointer, (slot, record.size));
                script.leaked_bytes = script.leaked_bytes.checked_add(record.size).ok_or_else(too_large)?;
                script.peak_bytes = script.peak_bytes.max(script.leaked_bytes);
                (script.allocations, script.slots) = (script.allocations + 1, script.slots.max(slot + 1));
                (slot, Some(layout))
            }
            (Action::Free, true) => {
                let (slot, size) = self.live.remove(&record.pointer).unwrap_or_default();
                self.free_slots.push(slot);
                (script.frees, script.leaked_bytes) = (script.frees + 1, script.leaked_bytes - size);
                (slot, None)
            }
            (Action::Free, false) | (Action::Failure, _) => {
                script.skipped += 1;
                return Ok(());
            }
        };
        let next = self.streams.len() % MAX_STREAMS;
        let stream = *self.streams.entry(record.stream).or_insert(next);
        script.streams = script.streams.max(stream + 1);
        script.steps.push(Step { line, time, slot, stream, layout });
        Ok(())
    }

    /// Converts a time of day to the time since the first line. Threads log slightly out of order, so only a
    /// step back of more than an hour is taken to mean that midnight has passed.
    fn elapsed(&mut self, time: Duration) -> Duration {
        let (latest, elapsed) = self.latest_time.get_or_insert((time, Duration::ZERO));
        let step = time.checked_sub(*latest).unwrap_or_else(|| (time + DAY).saturating_sub(*latest));
        if step < DAY - Duration::from_secs(3600) {
            (*latest, *elapsed) = (time, *elapsed + step);
        }
        *elapsed
    }
}

/// The state of a running replay. Allocations that are still live are freed on drop.
#[derive(Debug)]
struct Replay<'a> {
    resource: &'a Resource,
    streams: Vec<Stream>,
    /// Each live allocation, with its stream.
    slots: Vec<Option<(Allocation, usize)>>,
    live_bytes: usize,
}

impl Replay<'_> {
    fn run_step(&mut self, step: &Step) -> Result<()> {
        let (stream, slot) = (&self.streams[step.stream], &mut self.slots[step.slot]);
        if let Some(layout) = step.layout {
            *slot = Some((self.resource.allocate(layout, stream)?, step.stream));
            self.live_bytes += layout.size();
            return Ok(());
        }
        // The program that wrote the log must have ordered its streams like this, or more strictly.
        if let Some((_, allocated_on)) =
            slot.as_ref().filter(|(_, allocated_on)| *allocated_on != step.stream)
        {
            stream.wait(&self.streams[*allocated_on].record_lazily())?;
        }
        if let Some((allocation, _)) = slot.take() {
            self.live_bytes -= allocation.size();
            // SAFETY: the allocation is this resource's, is never used, and the stream is ordered after it.
            unsafe { self.resource.deallocate(allocation, stream) };
        }
        Ok(())
    }
}

impl Drop for Replay<'_> {
    fn drop(&mut self) {
        for (allocation, stream) in self.slots.drain(..).flatten() {
            // SAFETY: the allocation is this resource's, from this stream, and is never used.
            unsafe { self.resource.deallocate(allocation, &self.streams[stream]) };
        }
        self.streams.iter().for_each(|stream| log_on_error(stream.synchronize()));
    }
}
