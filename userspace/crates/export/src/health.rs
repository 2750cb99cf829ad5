//! The figures behind the agent's own metrics.

use cgmeter_model::fields::Instrument;
use cgmeter_model::{
    Health, RecordingHealth, Refusals, Schema, SourceState, SourceStatus, seconds,
};

use super::metrics;

#[derive(Default)]
pub struct AgentHealth {
    pub collector: Health,
    /// Rows that went to `overflow` because the ledger was full.
    pub backlog_overflows: u64,
    /// Points that the receiver rejected in a request that it accepted.
    pub rejected_points: u64,
    /// Points that were too large for a request even by themselves.
    pub oversized_points: u64,
    /// Workloads' exports that were refused and then given up.
    pub abandoned: u64,
    /// This and the next two count the requests with workload data, by their outcome.
    pub accepted: u64,
    pub failed: u64,
    pub refused: u64,
}

impl AgentHealth {
    /// Every series: its metric, the value of the metric's attribute, and its own value.
    pub fn readings<'a>(&'a self, schema: &'a Schema) -> Vec<(&'static Instrument, &'a str, f64)> {
        let Health { workloads, cgroups, counting, cost, drops, .. } = &self.collector;
        let counts = [
            (&metrics::WORKLOADS, "", *workloads as u64),
            (&metrics::CGROUPS, "", *cgroups as u64),
            (&metrics::DROPS, "backlog_full", self.backlog_overflows),
            (&metrics::DROPS, "point_rejected", self.rejected_points),
            (&metrics::DROPS, "point_too_large", self.oversized_points),
            (&metrics::DROPS, "data_refused", self.abandoned),
            (&metrics::ERRORS, "", self.collector.errors),
            (&metrics::REQUESTS, "accepted", self.accepted),
            (&metrics::REQUESTS, "failed", self.failed),
            (&metrics::REQUESTS, "refused", self.refused),
            (&metrics::READS, "", cost.reads),
            (&metrics::SWITCHES, "full", cost.full_switches),
            (&metrics::SWITCHES, "short", cost.switches.saturating_sub(cost.full_switches)),
        ];
        let mut readings =
            counts.map(|(metric, label, count)| (metric, label, count as f64)).to_vec();
        for (event, up) in schema.events.iter().zip(counting) {
            readings.push((&metrics::EVENT_UP, &event.name, f64::from(*up)));
        }
        if let Some(level) = schema.cache_level() {
            readings.push((&metrics::CACHE_LEVEL, level.into(), 1.0));
        }
        for (reason, count) in drops {
            readings.push((&metrics::DROPS, &**reason, *count as f64));
        }
        for (reason, count) in &cost.interrupts {
            readings.push((&metrics::INTERRUPTS, &**reason, *count as f64));
        }
        readings.push((&metrics::INTERRUPT_TIME, "", seconds(cost.interrupt_ns)));
        readings.push((&metrics::READ_TIME, "", seconds(cost.read_ns)));
        readings.push((&metrics::SWITCH_TIME, "", seconds(cost.switch_ns)));
        readings.push((&metrics::WAKEUP_TIME, "", seconds(cost.wakeup_ns)));
        readings.push((&metrics::STALL_TIME, "", seconds(cost.stall_ns)));
        readings.push((&metrics::LOOK_TIME, "", seconds(cost.look_ns)));
        if let Some(progress_ns) = cost.progress_ns {
            readings.push((&metrics::PROGRESS_TIME, "", seconds(progress_ns)));
        }
        for SourceStatus { source, state, dropped, .. } in &self.collector.sources {
            let up = match state {
                SourceState::Up => 1.0,
                SourceState::Limited => 0.5,
                SourceState::Down => 0.0,
            };
            readings.push((&metrics::SOURCE_UP, source.into(), up));
            if let Some(reason) = source.drop_reason() {
                readings.push((&metrics::DROPS, reason, *dropped as f64));
            }
        }
        if let Some(RecordingHealth { backlog, errors, dropped }) = self.collector.recording {
            readings.push((&metrics::RECORDING_BACKLOG, "", backlog as f64));
            readings.push((&metrics::RECORDING_ERRORS, "", errors as f64));
            readings.push((&metrics::DROPS, "unrecorded", dropped as f64));
        }
        if let Some(Refusals { busy, wrong_token }) = self.collector.refusals {
            readings.push((&metrics::REFUSALS, "busy", busy as f64));
            readings.push((&metrics::REFUSALS, "wrong_token", wrong_token as f64));
        }
        readings.push((&metrics::AGENT_CPU_TIME, "", own_cpu_seconds()));
        if let Some(bytes) = own_resident_bytes() {
            readings.push((&metrics::AGENT_MEMORY, "", bytes));
        }
        readings
    }
}

fn own_cpu_seconds() -> f64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

fn own_resident_bytes() -> Option<f64> {
    let statm = std::fs::read_to_string("/proc/self/statm").ok()?;
    let pages: f64 = statm.split(' ').nth(1)?.parse().ok()?;
    Some(pages * rustix::param::page_size() as f64)
}
