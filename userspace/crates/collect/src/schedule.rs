//! The collector's thread, and when it takes which step. It shares nothing with the outputs
//! but a channel, so neither a slow receiver nor a full pipe can hold it up.

use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsFd;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use cgmeter_model::Interval;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use tokio::sync::mpsc;

use crate::collector::{Collector, SHORTEST_INTERVAL};
use crate::probe::DRAIN_PERIOD;
use crate::stopwatch::Stopwatch;

const HOUSEKEEPING_PERIOD: Duration = Duration::from_secs(1);

/// The longest time between readings, which keeps 32-bit buckets from wrapping twice.
const READ_PERIOD: Duration = Duration::from_secs(20);

/// Notices and the flushes that they cause are handled at most this often, however fast tasks move.
/// Within the budget, it also bounds how long a moved task is mischarged.
const NOTICE_PERIOD: Duration = Duration::from_millis(4);

/// After a step that can come hundreds of times a second, the thread rests this many times as long
/// as the step took. On a large host the steps are long.
const REST_FACTOR: u32 = 4;

/// How long the totals may stay unreadable before the agent gives up.
const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// How many intervals can wait for the outputs. After that, an interval runs on into the next.
const QUEUED_INTERVALS: usize = 4;

/// Each counter group gets this many turns in an interval, within the bounds below.
const TURNS_PER_INTERVAL: u32 = 8;
const SHORTEST_MEAN_TURN: Duration = Duration::from_millis(4);
const LONGEST_MEAN_TURN: Duration = Duration::from_millis(100);

/// One rotation can be slow by chance, so their cost is a moving average over about this many.
const ROTATIONS_AVERAGED: u32 = 8;

#[derive(Clone, Copy)]
pub struct Schedule {
    /// `None` makes the whole time one interval.
    pub interval: Option<Duration>,
    pub duration: Option<Duration>,
}

/// A collector at work on its own thread.
pub struct Running {
    /// The channel closes after the last interval.
    pub intervals: mpsc::Receiver<Interval>,
    /// Closing this pipe tells the thread to stop.
    stop: Option<PipeWriter>,
    thread: JoinHandle<Result<()>>,
}

impl Running {
    pub fn spawn(mut collector: Collector, schedule: Schedule) -> Result<Self> {
        collector.log_start();
        let (stopped, stop) = io::pipe()?;
        let (sender, intervals) = mpsc::channel(QUEUED_INTERVALS);
        let work = move || Scheduler::new(collector, schedule, stopped, sender).run_to_end();
        let thread = thread::Builder::new().name("collect".to_owned()).spawn(work)?;
        Ok(Self { intervals, stop: Some(stop), thread })
    }

    /// Asks for the last interval.
    pub fn stop(&mut self) {
        self.stop = None;
    }

    pub fn join(self) -> Result<()> {
        drop(self.stop);
        drop(self.intervals);
        self.thread.join().map_err(|_| anyhow!("the collector panicked"))?
    }
}

struct Scheduler {
    /// It is dropped first, so its hooks are detached by the time that the channel closes.
    collector: Collector,
    schedule: Schedule,
    stopped: PipeReader,
    intervals: mpsc::Sender<Interval>,
    due: Deadlines,
    /// How long it has lately taken to give every CPU its next counter group.
    rotation_takes: Duration,
}

/// When each step is next due. Most are counted from the end of the step before.
struct Deadlines {
    end: Option<Instant>,
    interval_end: Option<Instant>,
    read: Instant,
    housekeeping: Instant,
    samples: Instant,
    sockets: Instant,
    look: Instant,
    progress: Instant,
    rotation: Instant,
    notices: Instant,
    moves: Instant,
}

impl Scheduler {
    fn new(
        collector: Collector,
        schedule: Schedule,
        stopped: PipeReader,
        intervals: mpsc::Sender<Interval>,
    ) -> Self {
        let began = Instant::now() - collector.interval_age();
        let due = Deadlines {
            end: schedule.duration.map(|duration| began + duration),
            interval_end: schedule.interval.map(|interval| began + interval),
            // An early reading finds the busy cgroups, and shards them.
            read: began + HOUSEKEEPING_PERIOD,
            housekeeping: began + HOUSEKEEPING_PERIOD,
            samples: began,
            sockets: began,
            look: began,
            progress: began,
            rotation: began,
            notices: began,
            moves: began,
        };
        Self { collector, schedule, stopped, intervals, due, rotation_takes: Duration::ZERO }
    }

    /// However the run ends, the last interval has all that was measured.
    fn run_to_end(mut self) -> Result<()> {
        let ended = self.run();
        thread::sleep(SHORTEST_INTERVAL.saturating_sub(self.collector.interval_age()));
        let (last_interval, last_read) = match self.collector.end_interval(true) {
            Ok(interval) => (interval, Ok(())),
            Err(err) => (self.collector.end_without_reading(), Err(err)),
        };
        // Nobody is left to tell if the receiver is gone.
        let _ = self.intervals.blocking_send(last_interval);
        ended.and(last_read)
    }

    fn run(&mut self) -> Result<()> {
        let mut failing_since = None;
        loop {
            let is_stopped = self.sleep_until(self.next_deadline())?;
            let now = Instant::now();
            if is_stopped || self.due.end.is_some_and(|end| now >= end) {
                return Ok(());
            }
            match self.read_if_due() {
                None => {}
                Some(Ok(())) => failing_since = None,
                Some(Err(err)) => {
                    if now >= *failing_since.get_or_insert(now) + READ_TIMEOUT {
                        return Err(err.context("giving up after 10 s of errors"));
                    }
                    self.collector.report_error(&err);
                    self.due.read = Instant::now() + HOUSEKEEPING_PERIOD;
                }
            }
            self.take_steps_due_at(now);
        }
    }

    fn next_deadline(&self) -> Instant {
        let Self { collector, due, .. } = self;
        let mut earliest = due.housekeeping.min(due.read).min(due.samples);
        for deadline in [due.end, due.interval_end].into_iter().flatten() {
            earliest = earliest.min(deadline);
        }
        let optional_steps = [
            (collector.probe.can_list_ends(), due.sockets),
            (collector.is_looking(), due.look),
            (collector.is_sampling_progress(), due.progress),
            (collector.probe.rotation_len() > 1, due.rotation),
            (collector.probe.has_moves(), due.moves),
        ];
        for (is_needed, deadline) in optional_steps {
            if is_needed {
                earliest = earliest.min(deadline);
            }
        }
        earliest
    }

    /// Ends an interval or only reads the totals, if either is due. Returns how the reading went.
    fn read_if_due(&mut self) -> Option<Result<()>> {
        let now = Instant::now();
        let mut outcome = None;
        if let Some(interval_end) = &mut self.due.interval_end
            && let Some(interval) = self.schedule.interval
            && now >= *interval_end
        {
            let stopwatch = Stopwatch::start();
            // If the output has fallen behind, this interval runs on into the next.
            if let Ok(permit) = self.intervals.try_reserve() {
                outcome = Some(self.collector.end_interval(false).map(|ended| permit.send(ended)));
            }
            let earliest = Instant::now() + SHORTEST_INTERVAL.max(stopwatch.worked());
            while *interval_end < earliest {
                *interval_end += interval;
            }
        }
        if outcome.is_none() && now >= self.due.read {
            outcome = Some(self.collector.read_within_interval());
        }
        if outcome.is_some() {
            self.due.read = Instant::now() + READ_PERIOD;
        }
        outcome
    }

    /// Takes the steps other than readings.
    fn take_steps_due_at(&mut self, now: Instant) {
        if now >= self.due.housekeeping {
            self.collector.housekeeping();
            self.due.housekeeping = Instant::now() + HOUSEKEEPING_PERIOD;
            self.due.samples = Instant::now() + self.collector.probe.sample_period();
        } else if now >= self.due.samples {
            self.collector.take_samples();
            self.due.samples = Instant::now() + self.collector.probe.sample_period();
        }
        if self.collector.probe.can_list_ends() && now >= self.due.sockets {
            let pause = self.collector.sample_sockets();
            self.due.sockets = Instant::now() + pause;
        }
        if self.collector.is_looking() && now >= self.due.look {
            let pause = self.collector.continue_look();
            self.due.look = Instant::now() + pause;
        }
        if self.collector.is_sampling_progress() && now >= self.due.progress {
            self.collector.continue_progress_turn(false);
            self.due.progress = now + DRAIN_PERIOD;
        }
        if self.collector.probe.rotation_len() > 1 && now >= self.due.rotation {
            self.rotate_counters();
        }
        if now >= self.due.notices && self.collector.follow_changes() {
            self.due.notices = Instant::now() + NOTICE_PERIOD;
        }
        if self.collector.probe.has_moves() && now >= self.due.moves {
            let took = timed(|| self.collector.probe.flush_moved());
            let budget_pause = self.collector.probe.shortest_move_period();
            self.due.notices = Instant::now() + NOTICE_PERIOD;
            self.due.moves =
                Instant::now() + NOTICE_PERIOD.max(REST_FACTOR * took).max(budget_pause);
        }
    }

    /// Gives the next counter groups their turn. Each gets several an interval if the budget allows,
    /// and their lengths are random so that they cannot fall into step with a periodic workload.
    fn rotate_counters(&mut self) {
        let took = timed(|| self.collector.probe.rotate());
        let groups = self.collector.probe.rotation_len();
        let shortest_in_budget = self.collector.probe.shortest_turn();
        self.rotation_takes =
            ((ROTATIONS_AVERAGED - 1) * self.rotation_takes + took) / ROTATIONS_AVERAGED;
        let shortest_turn =
            shortest_in_budget.max(REST_FACTOR * self.rotation_takes) + self.rotation_takes;
        self.collector
            .set_rotation_is_slow(shortest_turn * groups as u32 > rotation_span(self.schedule));
        let mean = mean_turn(self.schedule, groups).max(shortest_in_budget).max(REST_FACTOR * took);
        self.due.rotation = Instant::now() + mean.mul_f64(0.5 + fastrand::f64());
    }

    /// Sleeps until `deadline`, or until there are notices and they are due to be handled. Returns
    /// whether the collector has been told to stop.
    fn sleep_until(&self, deadline: Instant) -> Result<bool> {
        let now = Instant::now();
        let wants_notices = now >= self.due.notices;
        let deadline = if wants_notices { deadline } else { deadline.min(self.due.notices) };
        let mut fds = [self.stopped.as_fd(), self.collector.probe.changes_fd()]
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let watched = if wants_notices { &mut fds[..] } else { &mut fds[..1] };
        let timeout = Timespec::try_from(deadline.saturating_duration_since(now))?;
        match poll(watched, Some(&timeout)) {
            Ok(_) | Err(Errno::INTR) => Ok(!fds[0].revents().is_empty()),
            // The limit on open files, if it is lowered far enough, also limits those to poll.
            Err(Errno::NOMEM | Errno::INVAL) => {
                thread::sleep(NOTICE_PERIOD);
                Ok(false)
            }
            Err(err) => Err(err.into()),
        }
    }
}

fn timed(step: impl FnOnce()) -> Duration {
    let stopwatch = Stopwatch::start();
    step();
    stopwatch.worked()
}

/// How long a counter group's turn is on average, unless the budget makes it longer.
pub fn mean_turn(schedule: Schedule, groups: usize) -> Duration {
    let mean = rotation_span(schedule) / (TURNS_PER_INTERVAL * groups.max(1) as u32);
    mean.clamp(SHORTEST_MEAN_TURN, LONGEST_MEAN_TURN)
}

/// The time in which each counter group should have had a turn.
fn rotation_span(schedule: Schedule) -> Duration {
    schedule.interval.or(schedule.duration).unwrap_or(Duration::from_secs(1))
}
