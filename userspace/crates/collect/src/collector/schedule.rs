//! The collector's thread, and when it does what. It shares nothing with the outputs
//! but a channel, so neither a slow receiver nor a full pipe can hold it up.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsFd;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use cgmeter_model::Interval;
use log::{Level, info, log};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use tokio::sync::mpsc;

use super::{Collector, LookPolicy, uncountable_events};
use crate::probe::{DRAIN_PERIOD, mono_ns};

const HOUSEKEEPING_PERIOD: Duration = Duration::from_secs(1);

/// The longest time between readings, which keeps 32-bit buckets from wrapping twice.
const READ_PERIOD: Duration = Duration::from_secs(20);

/// Notices and the flushes that they cause are handled at most this often, however fast tasks move.
/// Within the budget, it also bounds how long a moved task is mischarged.
const NOTICE_PERIOD: Duration = Duration::from_millis(4);

/// Leaves a millisecond each for a stale marker, an initial zero and a value.
pub const SHORTEST_INTERVAL: Duration = Duration::from_millis(5);

/// After a step that can come hundreds of times a second, the thread rests this many times as long
/// as the step took. On a large host the steps are long.
const REST: u32 = 4;

/// How long the totals may stay unreadable before the agent gives up.
const READ_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
pub struct Schedule {
    /// `None` makes the whole time one interval.
    pub interval: Option<Duration>,
    pub duration: Option<Duration>,
}

/// A collector at work on its own thread.
pub struct Running {
    /// Closes after the last interval.
    pub intervals: mpsc::Receiver<Interval>,
    stop: Option<PipeWriter>,
    thread: JoinHandle<Result<()>>,
}

impl Running {
    pub fn spawn(mut collector: Collector, schedule: Schedule) -> Result<Self> {
        let Collector { selection, probe, .. } = &collector;
        // `why` ends with the same in its notes.
        let level =
            if collector.look.policy == LookPolicy::Always { Level::Debug } else { Level::Warn };
        for (names, why) in uncountable_events(&selection.events, &probe.abilities.uncountable) {
            log!(level, "continuing without {names}: {why}");
        }
        collector.limits().iter().for_each(|limit| collector.warnings.give_once(&limit.text));
        info!("counting on {} CPUs", collector.probe.cpu_count());
        let (stopped, stop) = io::pipe()?;
        let (sender, intervals) = mpsc::channel(4);
        let work = move || collect(collector, schedule, &stopped, &sender);
        let thread = thread::Builder::new().name("collect".to_owned()).spawn(work)?;
        Ok(Self { intervals, stop: Some(stop), thread })
    }

    /// Asks for the last interval.
    pub fn stop(&mut self) {
        self.stop = None;
    }

    pub fn join(self) -> Result<()> {
        drop((self.stop, self.intervals));
        self.thread.join().map_err(|_| anyhow!("the collector panicked"))?
    }
}

/// When each step is next due. Each is counted from the end of the step before it.
struct Deadlines {
    end: Option<Instant>,
    interval_end: Option<Instant>,
    read: Instant,
    housekeeping: Instant,
    samples: Instant,
    look: Instant,
    progress: Instant,
    turn: Instant,
    notices: Instant,
    moves: Instant,
}

/// However it ends, the last interval has all that was measured.
fn collect(
    mut collector: Collector,
    schedule: Schedule,
    stopped: &PipeReader,
    intervals: &mpsc::Sender<Interval>,
) -> Result<()> {
    let ended = run(&mut collector, schedule, stopped, intervals);
    thread::sleep(SHORTEST_INTERVAL.saturating_sub(age_of_interval(&collector)));
    let (last, read) = match collector.end_interval(true) {
        Ok(last) => (last, Ok(())),
        Err(err) => (collector.end_without_reading(), Err(err)),
    };
    // Nobody is left to tell if the receiver is gone.
    let _ = intervals.blocking_send(last);
    ended.and(read)
}

fn run(
    collector: &mut Collector,
    schedule: Schedule,
    stopped: &PipeReader,
    intervals: &mpsc::Sender<Interval>,
) -> Result<()> {
    let mut due = Deadlines::new(schedule, Instant::now() - age_of_interval(collector));
    let mut failing_since = None;
    loop {
        let stop = sleep(collector, stopped, due.notices, due.earliest(collector))?;
        let now = Instant::now();
        if stop || due.end.is_some_and(|end| now >= end) {
            return Ok(());
        }
        match read_if_due(collector, schedule, &mut due, intervals) {
            None => {}
            Some(Ok(())) => failing_since = None,
            Some(failed) if now < *failing_since.get_or_insert(now) + READ_TIMEOUT => {
                collector.log_and_continue(failed);
                due.read = Instant::now() + HOUSEKEEPING_PERIOD;
            }
            Some(failed) => return failed.context("giving up after 10 s of errors"),
        }
        if now >= due.housekeeping {
            collector.housekeeping();
            due.housekeeping = Instant::now() + HOUSEKEEPING_PERIOD;
            due.samples = Instant::now() + collector.probe.sample_period();
        } else if now >= due.samples {
            collector.take_samples();
            due.samples = Instant::now() + collector.probe.sample_period();
        }
        if collector.look.is_on() && now >= due.look {
            let rest = collector.continue_look();
            due.look = Instant::now() + rest;
        }
        if collector.progress.is_on() && now >= due.progress {
            collector.continue_turn(false);
            due.progress = now + DRAIN_PERIOD;
        }
        if collector.probe.rotation_len() > 1 && now >= due.turn {
            due.turn = take_turn(collector, schedule);
        }
        if now >= due.notices && collector.follow_changes() {
            due.notices = Instant::now() + NOTICE_PERIOD;
        }
        if collector.probe.has_moves() && now >= due.moves {
            let took = timed(|| collector.probe.flush_moved());
            let rest = NOTICE_PERIOD.max(REST * took).max(collector.probe.shortest_move_period());
            (due.notices, due.moves) = (Instant::now() + NOTICE_PERIOD, Instant::now() + rest);
        }
    }
}

impl Deadlines {
    fn new(schedule: Schedule, began: Instant) -> Self {
        Self {
            end: schedule.duration.map(|duration| began + duration),
            interval_end: schedule.interval.map(|interval| began + interval),
            // An early reading finds the busy cgroups, and shards them.
            read: began + HOUSEKEEPING_PERIOD,
            housekeeping: began + HOUSEKEEPING_PERIOD,
            samples: began,
            look: began,
            progress: began,
            turn: began,
            notices: began,
            moves: began,
        }
    }

    fn earliest(&self, collector: &Collector) -> Instant {
        let turn = (collector.probe.rotation_len() > 1).then_some(self.turn);
        let moves = collector.probe.has_moves().then_some(self.moves);
        let look = collector.look.is_on().then_some(self.look);
        let progress = collector.progress.is_on().then_some(self.progress);
        let others = [
            self.end,
            self.interval_end,
            Some(self.read),
            Some(self.samples),
            look,
            progress,
            turn,
            moves,
        ];
        others.into_iter().flatten().fold(self.housekeeping, Instant::min)
    }
}

/// Ends an interval or only reads the totals, if either is due.
fn read_if_due(
    collector: &mut Collector,
    schedule: Schedule,
    due: &mut Deadlines,
    intervals: &mpsc::Sender<Interval>,
) -> Option<Result<()>> {
    let (now, mut read) = (Instant::now(), None);
    if let (Some(at), Some(interval)) = (due.interval_end.as_mut(), schedule.interval)
        && now >= *at
    {
        // If the output has fallen behind, this interval runs on into the next.
        if let Ok(permit) = intervals.try_reserve() {
            read = Some(collector.end_interval(false).map(|ended| permit.send(ended)));
        }
        let earliest = Instant::now() + SHORTEST_INTERVAL.max(now.elapsed());
        while *at < earliest {
            *at += interval;
        }
    }
    if read.is_none() && now >= due.read {
        read = Some(collector.read().map(|mono_ns| collector.read_sources(mono_ns, false)));
    }
    read.inspect(|_| due.read = Instant::now() + READ_PERIOD)
}

/// Gives the next groups their turn, and returns when it is to end. Each gets several an interval
/// if the budget allows, and their lengths are random so that they cannot fall into step with a
/// periodic workload.
fn take_turn(collector: &mut Collector, schedule: Schedule) -> Instant {
    let took = timed(|| collector.probe.rotate());
    let (groups, shortest) = (collector.probe.rotation_len(), collector.probe.shortest_turn());
    // One turn can be slow by chance.
    collector.turn_takes = (7 * collector.turn_takes + took) / 8;
    let least = shortest.max(REST * collector.turn_takes) + collector.turn_takes;
    collector.turns_are_slow = least * groups as u32 > span(schedule);
    let mean = mean_turn(schedule, groups).max(shortest).max(REST * took);
    Instant::now() + mean.mul_f64(0.5 + fastrand::f64())
}

fn timed(step: impl FnOnce()) -> Duration {
    let began = Instant::now();
    step();
    began.elapsed()
}

/// Sleeps until `deadline`, or until there are changes and it is `listen_at`.
/// Returns whether the collector has been told to stop.
fn sleep(
    collector: &Collector,
    stopped: &PipeReader,
    listen_at: Instant,
    deadline: Instant,
) -> Result<bool> {
    let now = Instant::now();
    let listening = now >= listen_at;
    let deadline = if listening { deadline } else { deadline.min(listen_at) };
    let mut fds = [stopped.as_fd(), collector.probe.changes_fd()]
        .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    let timeout = Timespec::try_from(deadline.saturating_duration_since(now))?;
    match poll(&mut fds[..1 + usize::from(listening)], Some(&timeout)) {
        Ok(_) | Err(Errno::INTR) => Ok(!fds[0].revents().is_empty()),
        // The limit on open files, if it is lowered far enough, also limits those to poll.
        Err(Errno::NOMEM | Errno::INVAL) => {
            thread::sleep(NOTICE_PERIOD);
            Ok(false)
        }
        Err(err) => Err(err.into()),
    }
}

/// How long a group counts on average, unless the budget makes that longer.
pub fn mean_turn(schedule: Schedule, groups: usize) -> Duration {
    let mean = span(schedule) / (8 * groups.max(1) as u32);
    mean.clamp(Duration::from_millis(4), Duration::from_millis(100))
}

/// The time in which each group should have had a turn.
fn span(schedule: Schedule) -> Duration {
    schedule.interval.or(schedule.duration).unwrap_or(Duration::from_secs(1))
}

fn age_of_interval(collector: &Collector) -> Duration {
    Duration::from_nanos(mono_ns() - collector.interval_start_ns)
}
