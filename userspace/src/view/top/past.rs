//! `top` away from the present: what the user has asked to see, and how that gets on the screen.

use std::collections::VecDeque;

use anyhow::Result;
use cgmeter_model::{Interval, Key, Period};

use super::{App, Mode};

/// A key that is held down must not go on for long after it is let go.
const MOST_QUEUED: usize = 8;

pub enum Travel {
    /// By one interval.
    Back,
    Forward,
    /// By five minutes.
    LeapBack,
    LeapForward,
    /// To a time, as the user typed it.
    Typed(String),
    NextIncident,
    LastIncident,
}

pub struct Arrival {
    /// The last is the one to show.
    pub intervals: Vec<Interval>,
    pub remark: Option<String>,
    /// The one to put the cursor on.
    pub workload: Option<Key>,
}

#[derive(Default)]
pub struct TravelState {
    queue: VecDeque<Travel>,
    is_under_way: bool,
    pub is_in_the_past: bool,
    /// About the last journey. It stays until the next key.
    pub remark: Option<String>,
}

impl App {
    /// The next journey to make, with the interval that it starts from.
    pub fn depart(&mut self) -> Option<(Period, Travel)> {
        let to = self.travel.queue.pop_front_if(|_| !self.travel.is_under_way)?;
        self.travel.is_under_way = true;
        Some((self.interval.period(), to))
    }

    pub fn is_travelling(&self) -> bool {
        self.travel.is_under_way
    }

    pub fn arrive(&mut self, arrival: Result<Arrival>) {
        self.travel.is_under_way = false;
        match arrival {
            Ok(arrival) => self.start_at(arrival),
            Err(err) => {
                (self.travel.remark, self.travel.queue) =
                    (Some(format!("{err:#}")), VecDeque::new())
            }
        }
    }

    pub fn start_at(&mut self, Arrival { intervals, remark, workload }: Arrival) {
        let shown = std::mem::take(&mut self.interval);
        let newest =
            self.paused.take().flatten().or((!self.travel.is_in_the_past).then_some(shown));
        self.chosen = workload.or(self.chosen.take());
        self.forget_earlier_intervals();
        intervals.into_iter().for_each(|interval| self.show(interval));
        (self.paused, self.travel.is_in_the_past, self.travel.remark) =
            (Some(newest), true, remark);
    }

    pub(super) fn ask_to_travel(&mut self, to: Travel) {
        if self.travel.queue.len() < MOST_QUEUED {
            self.travel.queue.push_back(to);
        }
    }

    /// It also ends a pause, and gives up a journey.
    pub(super) fn return_to_live(&mut self) {
        if std::mem::take(&mut self.travel).is_in_the_past {
            self.forget_earlier_intervals();
        }
        self.paused.take().flatten().into_iter().for_each(|newest| self.show(newest));
    }

    pub(super) fn go_to_the_typed_time(&mut self) {
        if let Mode::GoingTo(text) = std::mem::take(&mut self.mode) {
            self.ask_to_travel(Travel::Typed(text));
        }
    }

    fn forget_earlier_intervals(&mut self) {
        (self.sparklines, self.folded) = Default::default();
    }
}
