//! The past in `top`: which time the user has asked to see, and how that gets on the screen.

use std::collections::VecDeque;

use anyhow::Result;
use cgmeter_model::{FoldedUsage, Interval, Key, Period};

use super::sparklines::Sparklines;
use super::{App, Mode};

/// The queue is short, so that a key that was held down stops acting soon after it is let go.
const MOST_QUEUED: usize = 8;

/// A request to show another time.
pub enum Travel {
    /// This and `Forward` move by one interval.
    Back,
    Forward,
    /// This and `LeapForward` move by five minutes.
    LeapBack,
    LeapForward,
    /// This moves to a time, which is given as the user typed it.
    Typed(String),
    NextIncident,
    LastIncident,
}

/// What was read in answer to a [`Travel`].
pub struct Arrival {
    /// The last interval is the one to show. The earlier ones fill the sparklines.
    pub intervals: Vec<Interval>,
    pub remark: Option<String>,
    /// The workload to put the cursor on.
    pub workload: Option<Key>,
}

#[derive(Default)]
pub struct TravelState {
    queue: VecDeque<Travel>,
    /// Whether a request has been handed out, and not yet answered.
    is_reading: bool,
    pub is_in_the_past: bool,
    /// A message about the last request. It stays until the next key.
    pub remark: Option<String>,
}

impl App {
    /// Hands out the next request, with the period of the interval that it starts from. Only one
    /// request is out at a time.
    pub fn depart(&mut self) -> Option<(Period, Travel)> {
        if self.travel.is_reading {
            return None;
        }
        let request = self.travel.queue.pop_front()?;
        self.travel.is_reading = true;
        Some((self.interval.period(), request))
    }

    pub fn is_travelling(&self) -> bool {
        self.travel.is_reading
    }

    /// Takes the answer to the request that [`Self::depart`] handed out.
    pub fn arrive(&mut self, arrival: Result<Arrival>) {
        self.travel.is_reading = false;
        match arrival {
            Ok(arrival) => self.start_at(arrival),
            Err(err) => {
                self.travel.remark = Some(format!("{err:#}"));
                self.travel.queue.clear();
            }
        }
    }

    pub fn start_at(&mut self, Arrival { intervals, remark, workload }: Arrival) {
        let shown = std::mem::take(&mut self.interval);
        // The newest live interval is held, to be shown again on the return to the present.
        if self.held.is_none() && !self.travel.is_in_the_past {
            self.held = Some(shown);
        }
        if workload.is_some() {
            self.chosen = workload;
        }
        self.forget_earlier_intervals();
        for interval in intervals {
            self.show(interval);
        }
        self.is_paused = true;
        self.travel.is_in_the_past = true;
        self.travel.remark = remark;
    }

    pub(super) fn ask_to_travel(&mut self, request: Travel) {
        if self.travel.queue.len() < MOST_QUEUED {
            self.travel.queue.push_back(request);
        }
    }

    /// This also ends a pause, and drops every request that has not been answered.
    pub(super) fn return_to_live(&mut self) {
        if self.travel.is_in_the_past {
            self.forget_earlier_intervals();
        }
        self.travel = TravelState::default();
        self.is_paused = false;
        if let Some(newest) = self.held.take() {
            self.show(newest);
        }
    }

    pub(super) fn go_to_the_typed_time(&mut self) {
        if let Mode::GoingTo(text) = std::mem::take(&mut self.mode) {
            self.ask_to_travel(Travel::Typed(text));
        }
    }

    fn forget_earlier_intervals(&mut self) {
        self.sparklines = Sparklines::default();
        self.folded = FoldedUsage::default();
    }
}
