//! perf's tool events. perf takes them in `-e`, but works them out itself, and no PMU counts them.

use super::syntax::Spec;

/// The tool events that are constants of the machine. An expression has each as `#name`.
const CONSTANTS: &str =
    "core_wide has_pmem num_cores num_cpus_online num_dies num_packages smt_on system_tsc_freq";

pub enum ToolEvent {
    /// One that becomes a metric.
    Metric { name: String, expression: String },
    /// `user_time` or `system_time`.
    CommandTime,
}

impl ToolEvent {
    /// The tool event that `spec` names, as in `duration_time` or `tool/duration_time/`.
    pub fn of(spec: &Spec) -> Option<Self> {
        let name = match spec.terms.first() {
            Some(term) if spec.slashed && spec.head == "tool" => term.key.to_lowercase(),
            _ => spec.head.to_lowercase(),
        };
        let expression = match name.as_str() {
            "user_time" | "system_time" => return Some(Self::CommandTime),
            // perf gives it in nanoseconds.
            "duration_time" => "duration_time * 1e9".to_owned(),
            _ if CONSTANTS.split(' ').any(|known| known == name) => format!("#{name}"),
            _ => return None,
        };
        Some(Self::Metric { name, expression })
    }

    pub fn why_uncounted(&self) -> &'static str {
        match self {
            Self::Metric { .. } => "it is one of perf's tool events; -e shows it as a metric",
            Self::CommandTime => "perf times only the command that it runs; see the CPU time",
        }
    }
}
