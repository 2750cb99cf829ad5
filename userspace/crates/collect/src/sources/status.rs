//! Which sources there are, and whether each works.

use std::collections::BTreeMap;

use cgmeter_model::{Source, SourceState, SourceStatus};
use log::{info, warn};

/// How a reading went: what it lacked if anything, or why it gave nothing.
pub type ReadOutcome = Result<Option<String>, String>;

#[derive(Default)]
pub struct Statuses(BTreeMap<Source, SourceStatus>);

fn job(source: Source) -> &'static str {
    match source {
        Source::Tasks => "accounting for runs and delays, in BPF",
        Source::Cgroup => "reading memory, I/O and pressure files",
        Source::Block => "timing block requests, in BPF",
        Source::Network => "reading the counters of namespaces and tap devices",
        Source::Libvirt => "reading domain statistics",
        Source::Resctrl => "reading monitoring groups",
    }
}

impl Statuses {
    /// Logs a change, so a problem is logged once for as long as it lasts.
    pub fn set(&mut self, source: Source, outcome: ReadOutcome) -> &mut SourceStatus {
        let (state, detail) = match outcome {
            Ok(None) => (SourceState::Up, job(source).to_owned()),
            Ok(Some(lack)) => (SourceState::Limited, lack),
            Err(why) => (SourceState::Down, why),
        };
        let working = || SourceStatus {
            source,
            state: SourceState::Up,
            detail: job(source).into(),
            dropped: 0,
        };
        let status = self.0.entry(source).or_insert_with(working);
        if status.detail != detail {
            match state {
                SourceState::Up => info!("the source `{source}` is working now"),
                SourceState::Limited => warn!("the source `{source}` is incomplete: {detail}"),
                SourceState::Down => warn!("continuing without the source `{source}`: {detail}"),
            }
        }
        status.state = state;
        status.detail = detail;
        status
    }

    pub fn to_vec(&self) -> Vec<SourceStatus> {
        self.0.values().cloned().collect()
    }
}
