//! Usage that is in no row yet. Most waits only for the end of the interval. Some is deferred
//! for longer, and then keeps the span in which it happened.

use cgmeter_model::{Span, Usage};

use super::Tasks;
use super::blame::Samples;

#[derive(Default)]
pub struct Unreported {
    /// The usage in the interval in progress.
    pub current: Delta,
    /// The usage in earlier intervals, and the span that covers them.
    pub late: Option<Box<(Span, Delta)>>,
}

/// What a cgroup used, the samples of who held the CPU while it waited, and which tasks did so.
#[derive(Default)]
pub struct Delta {
    pub usage: Usage,
    pub samples: Samples,
    pub tasks: Tasks,
}

impl Unreported {
    pub fn new(usage: Usage, samples: Samples) -> Self {
        Self { current: Delta { usage, samples, tasks: Tasks::default() }, late: None }
    }

    pub fn of_tasks(tasks: Tasks) -> Self {
        Self { current: Delta { tasks, ..Delta::default() }, late: None }
    }

    pub fn is_active(&self) -> bool {
        self.current.usage.is_active() || self.late.is_some()
    }

    pub fn add(&mut self, other: Self) {
        self.current.add(other.current);
        if let Some(late) = other.late {
            let (span, delta) = *late;
            self.add_late(span, delta);
        }
    }

    /// Makes the current usage late, since the interval `span` has ended without a row for it.
    pub fn defer(&mut self, span: Span) {
        if self.current.usage.is_active() {
            let current = std::mem::take(&mut self.current);
            self.add_late(span, current);
        }
    }

    fn add_late(&mut self, span: Span, delta: Delta) {
        let late = self.late.get_or_insert_with(|| (span, Delta::default()).into());
        let (late_span, late_delta) = &mut **late;
        *late_span = late_span.union(span);
        late_delta.add(delta);
    }
}

impl Delta {
    fn add(&mut self, other: Self) {
        self.usage.absorb(other.usage);
        self.samples.add(other.samples);
        self.tasks.add(other.tasks);
    }
}
