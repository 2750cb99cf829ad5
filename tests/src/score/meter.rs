//! How a load fared by its own clock, and whether that is harm, good service or recovery.

use std::fmt;
use std::fs;
use std::process::Command;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::stage::Stage;
use crate::{binary, quantile};

/// A load is hurt if it is served this much less often, which chance does not do to hundreds of calls.
const HURT_RATE_RATIO: f64 = 0.75;

/// It is also hurt if this share of its calls fails.
const HURT_FAILED_SHARE: f64 = 0.1;

/// It is slower if its calls take this many times as long, and so much longer that a user could tell.
const SLOWER_RATIO: f64 = 1.5;
const SLOWER_S: f64 = 0.001;

/// The log of a load that measures itself.
#[derive(Clone)]
pub struct Meter {
    log: String,
    parse: fn(&str) -> Option<Call>,
}

pub struct Call {
    pub end_unix_s: f64,
    /// It is `None` if the call failed.
    pub seconds: Option<f64>,
}

/// How a load makes its calls.
#[derive(Clone, Copy)]
pub enum Pace {
    /// So many a second, at random times, shared by so many callers.
    Open(f64, u32),
    /// So many callers, which never pause.
    Closed(u32),
}

/// From one Unix time to another, in seconds.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Period {
    pub start_unix_s: f64,
    pub end_unix_s: f64,
}

/// The calls that ended in a period. The times are of those that were served, if any was.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Figures {
    pub served_per_s: f64,
    pub failed_per_s: f64,
    pub mean_s: Option<f64>,
    pub p50_s: Option<f64>,
    pub p99_s: Option<f64>,
}

impl Stage {
    /// Starts `load calls` in a workload. `call` is one of its subcommands.
    pub fn calls(&mut self, workload: &str, pace: Pace, call: &str) -> Result<Meter> {
        self.calls_with(workload, pace, call, |_| ())
    }

    pub fn calls_with(
        &mut self,
        workload: &str,
        pace: Pace,
        call: &str,
        prepare: impl FnOnce(&mut Command),
    ) -> Result<Meter> {
        let log = self.file(&format!("{}.calls", workload.replace('/', "-")));
        let meter = Meter::new(log, parse_call);
        let options = match pace {
            Pace::Open(per_s, callers) => {
                meter.set_rate(per_s)?;
                format!("--rate-from {} --callers {callers}", meter.rate_file())
            }
            Pace::Closed(callers) => format!("--callers {callers}"),
        };
        let args = format!("calls {options} {} {call}", meter.log);
        let mut command = self.command(workload, binary("load"), &args)?;
        prepare(&mut command);
        self.spawn(&mut command)?;
        Ok(meter)
    }
}

impl Meter {
    pub fn new(log: String, parse: fn(&str) -> Option<Call>) -> Self {
        Self { log, parse }
    }

    /// For an open loop of `load calls`.
    pub fn set_rate(&self, per_s: f64) -> Result<()> {
        let new_file = format!("{}.new", self.rate_file());
        fs::write(&new_file, per_s.to_string())?;
        Ok(fs::rename(new_file, self.rate_file())?)
    }

    pub fn has_served(&self) -> bool {
        let log = fs::read_to_string(&self.log).unwrap_or_default();
        log.lines().filter_map(self.parse).any(|call| call.seconds.is_some())
    }

    pub fn figures(&self, period: Period) -> Result<Figures> {
        let log = fs::read_to_string(&self.log)?;
        // The last line may be half written.
        let lines = log.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
        Ok(Figures::of(lines.filter_map(self.parse), period))
    }

    fn rate_file(&self) -> String {
        format!("{}.rate", self.log)
    }
}

fn parse_call(line: &str) -> Option<Call> {
    let (end, seconds) = line.split_once(' ')?;
    Some(Call { end_unix_s: end.parse().ok()?, seconds: seconds.parse().ok() })
}

impl Period {
    pub fn until_now(start_unix_s: f64) -> Self {
        Self { start_unix_s, end_unix_s: super::unix_s() }
    }

    pub fn seconds(self) -> f64 {
        self.end_unix_s - self.start_unix_s
    }
}

impl Figures {
    pub fn of(calls: impl Iterator<Item = Call>, period: Period) -> Self {
        let within = period.start_unix_s..period.end_unix_s;
        let calls = Vec::from_iter(calls.filter(|call| within.contains(&call.end_unix_s)));
        let times = Vec::from_iter(calls.iter().filter_map(|call| call.seconds));
        let served = times.len() as f64;
        let has_times = !times.is_empty();
        Self {
            served_per_s: served / period.seconds(),
            failed_per_s: (calls.len() as f64 - served) / period.seconds(),
            mean_s: has_times.then(|| times.iter().sum::<f64>() / served),
            p50_s: has_times.then(|| quantile(times.clone(), 0.5)),
            p99_s: has_times.then(|| quantile(times.clone(), 0.99)),
        }
    }

    pub fn is_working(&self) -> bool {
        self.served_per_s > 0.0 && self.failed_share() < HURT_FAILED_SHARE
    }

    pub fn is_served_within(&self, promise_s: f64) -> bool {
        self.failed_per_s == 0.0 && self.p99_s.is_some_and(|p99_s| p99_s <= promise_s)
    }

    pub fn is_worse_than(&self, before: &Self) -> bool {
        self.serves_less_than(before) || self.is_slower_than(before)
    }

    /// A load that is no longer served at all is slower.
    pub fn is_slower_than(&self, before: &Self) -> bool {
        let Some(before_s) = before.mean_s else { return false };
        self.mean_s.is_none_or(|now_s| now_s > (SLOWER_RATIO * before_s).max(before_s + SLOWER_S))
    }

    /// The share of the loss from `calm` to `fault` that has been won back. It is of the calls that
    /// are served if those were lost, and otherwise of their time.
    pub fn recovery(&self, calm: &Self, fault: &Self) -> f64 {
        let won_back = |calm: f64, fault: f64, now: f64| (now - fault) / (calm - fault);
        if fault.serves_less_than(calm) {
            return won_back(calm.served_per_s, fault.served_per_s, self.served_per_s);
        }
        match (calm.mean_s, fault.mean_s, self.mean_s) {
            (Some(calm_s), Some(fault_s), Some(now_s)) if self.is_working() => {
                won_back(calm_s, fault_s, now_s)
            }
            _ => 0.0,
        }
    }

    fn serves_less_than(&self, before: &Self) -> bool {
        self.served_per_s < HURT_RATE_RATIO * before.served_per_s || !self.is_working()
    }

    fn failed_share(&self) -> f64 {
        self.failed_per_s / (self.served_per_s + self.failed_per_s)
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:.1}/s", self.served_per_s)?;
        if let Some((mean_s, p99_s)) = self.mean_s.zip(self.p99_s) {
            write!(out, ", mean {:.1} ms, p99 {:.1} ms", 1e3 * mean_s, 1e3 * p99_s)?;
        }
        if self.failed_per_s > 0.0 {
            write!(out, ", {:.0}% failed", 100.0 * self.failed_share())?;
        }
        Ok(())
    }
}
