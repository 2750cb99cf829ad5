//! What one workload used in an interval, and what its waits and stalls are blamed on.

use std::cmp::Reverse;
use std::sync::Arc;

use super::{
    Details, Field, RelationKind, Resource, Schema, Span, Usage, UsualEvent, Workload, rescale,
};

/// The most culprits that a row names.
pub const MOST_CULPRITS: usize = 16;

/// What one workload used.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub workload: Arc<Workload>,
    /// When the usage happened. Every rate is over this span, which for a late row is not the interval's.
    pub span: Span,
    /// Each event's count is the estimate for all of the CPU time.
    pub usage: Usage,
    /// The workloads that this one waited behind, the longest wait first. These waits and those in
    /// [`Field::BLAME`] add up to its whole wait.
    pub culprits: Vec<Culprit>,
    pub details: Details,
    /// Whether this is the workload's last row: its cgroup is gone, or it goes to `overflow` from here on.
    pub ended: bool,
    /// Whether this is a late row with the usage of brief cgroups below the workload.
    pub folded: bool,
}

/// A workload that held the CPU while another waited for it.
#[derive(Clone, Debug, PartialEq)]
pub struct Culprit {
    pub workload: Arc<Workload>,
    pub wait_ns: u64,
}

/// What a part of a wait or a stall is blamed on.
#[derive(Clone, Copy)]
pub enum Blamed<'a> {
    Culprit(&'a Workload),
    /// One of [`Field::BLAME`], or of a resource's [causes](Resource::causes).
    Cause(Field),
}

impl Row {
    pub fn new(workload: Arc<Workload>, span: Span, usage: Usage) -> Self {
        Self {
            workload,
            span,
            usage,
            culprits: Vec::new(),
            details: Details::default(),
            ended: false,
            folded: false,
        }
    }

    /// `ns` divided by the row's span. For CPU time, 1 is one whole CPU.
    pub fn share(&self, ns: u64) -> f64 {
        ns as f64 / self.span.ns().max(1) as f64
    }

    /// The value of the schema's derived metric at `index`, if it has one in this row.
    pub fn metric(&self, schema: &Schema, index: usize) -> Option<f64> {
        schema.metrics.get(index)?.of(&self.usage, self.span.ns())
    }

    pub fn metric_named(&self, schema: &Schema, name: &str) -> Option<f64> {
        self.metric(schema, schema.metrics.iter().position(|metric| metric.name == name)?)
    }

    /// The count of a usual event, if it was counted.
    pub fn count(&self, schema: &Schema, event: UsualEvent) -> Option<u64> {
        Some(self.usage.event(schema.position(event)?)?.count)
    }

    /// The parts of the wait that are not zero, longest first. Culprits beyond the first
    /// `most_culprits` count as other workloads.
    pub fn blame(&self, most_culprits: usize) -> Vec<(Blamed<'_>, u64)> {
        let culprits = self.culprits.iter().map(|culprit| (&*culprit.workload, culprit.wait_ns));
        self.blamed_parts(culprits, most_culprits, Field::BLAME.into_iter(), Field::BlameOthersNs)
    }

    /// The parts of the stall on `resource`, in the same form as [`blame`](Self::blame) gives.
    pub fn stall_blame(&self, resource: Resource, most_culprits: usize) -> Vec<(Blamed<'_>, u64)> {
        if self.usage.get(resource.total()).is_none() {
            return Vec::new();
        }
        let relations = self.details.related(RelationKind::Stall(resource));
        let culprits = relations.map(|relation| (&*relation.workload, relation.ns));
        self.blamed_parts(culprits, most_culprits, resource.causes(), resource.others())
    }

    /// `others` is the one of `causes` that takes the time of the culprits beyond `most_culprits`.
    fn blamed_parts<'a>(
        &self,
        mut culprits: impl Iterator<Item = (&'a Workload, u64)>,
        most_culprits: usize,
        causes: impl Iterator<Item = Field>,
        others: Field,
    ) -> Vec<(Blamed<'a>, u64)> {
        let named = culprits.by_ref().take(most_culprits);
        let mut parts = Vec::from_iter(named.map(|(workload, ns)| (Blamed::Culprit(workload), ns)));
        let unnamed_ns: u64 = culprits.map(|(_, ns)| ns).sum();
        parts.extend(causes.map(|cause| {
            let extra_ns = if cause == others { unnamed_ns } else { 0 };
            (Blamed::Cause(cause), self.usage.or_zero(cause) + extra_ns)
        }));
        parts.retain(|(_, ns)| *ns != 0);
        parts.sort_by_key(|(_, ns)| Reverse(*ns));
        parts
    }

    /// The longest single wait. A long one is exact, and a short one is read from the histogram.
    pub fn longest_wait_ns(&self, schema: &Schema) -> Option<u64> {
        let from_histogram = || schema.buckets.quantile_ns(&self.usage.waits, 1.0);
        self.details.longest_wait_ns.or_else(from_histogram)
    }

    /// Adds a later row's usage, culprits and details to this one's. The span does not change.
    pub fn add(&mut self, later: &Self) {
        self.usage.add(&later.usage);
        self.details.add(&later.details);
        if self.culprits.is_empty() {
            self.culprits.extend_from_slice(&later.culprits);
        } else {
            for more in &later.culprits {
                match self.culprits.iter_mut().find(|known| known.workload.key == more.workload.key)
                {
                    Some(known) => known.wait_ns += more.wait_ns,
                    None => self.culprits.push(more.clone()),
                }
            }
        }
        self.culprits.sort_by_key(|culprit| Reverse(culprit.wait_ns));
    }

    /// Stops naming the workloads that `is_named` rejects. What was blamed on them is then blamed on
    /// other workloads, so the parts of the wait and of each stall still add up.
    pub fn name_only(&mut self, mut is_named: impl FnMut(&Workload) -> bool) {
        for unnamed in self.culprits.extract_if(.., |culprit| !is_named(&culprit.workload)) {
            self.usage.increase(Field::BlameOthersNs, unnamed.wait_ns);
        }
        let Details { relations, replies, interference, .. } = &mut self.details;
        if let Some(replies) = replies {
            **replies = replies.naming(|peer| is_named(peer).then(|| peer.clone()));
        }
        for unnamed in relations.extract_if(.., |relation| !is_named(&relation.workload)) {
            if let RelationKind::Stall(resource) = unnamed.kind {
                self.usage.increase(resource.others(), unnamed.ns);
            }
        }
        if let Some(found) = interference {
            let count = found.slowdowns.len();
            found.slowdowns.retain(|slowdown| is_named(&slowdown.workload));
            found.has_unnamed_culprit |= found.slowdowns.len() < count;
            found.undecided.retain(|(_, neighbour)| is_named(neighbour));
        }
    }

    /// The part of this row that falls within `span`, supposing that its usage was spread evenly. The
    /// gauges go to the one part in which they were read.
    pub fn within(&self, span: Span) -> Option<Self> {
        let start_mono_ns = span.start_mono_ns.max(self.span.start_mono_ns);
        let end_mono_ns = span.end_mono_ns.min(self.span.end_mono_ns);
        if start_mono_ns >= end_mono_ns {
            return None;
        }
        // A part is a difference of running totals, so that the parts of a row add up to it exactly.
        let total_until =
            |sum, mono_ns: u64| rescale(sum, mono_ns - self.span.start_mono_ns, self.span.ns());
        let part_of = |sum| total_until(sum, end_mono_ns) - total_until(sum, start_mono_ns);

        let mut usage = self.usage.map_sums(part_of);
        let has_gauge_reading =
            start_mono_ns < usage.gauges_mono_ns && usage.gauges_mono_ns <= end_mono_ns;
        if !has_gauge_reading {
            usage.replace_gauges(0);
        }
        let mut culprits = self.culprits.clone();
        for culprit in &mut culprits {
            culprit.wait_ns = part_of(culprit.wait_ns);
        }
        let details = self.details.map_sums(part_of);
        Some(Self { culprits, details, ..Self::new(self.workload.clone(), span, usage) })
    }

    /// How long the workload ran, waited, stalled, was paused and delayed others. The busiest has the most.
    pub fn activity_ns(&self) -> u64 {
        self.usage
            .cpu_ns()
            .saturating_add(self.usage.lost_ns())
            .saturating_add(self.usage.or_zero(Field::CausedNs))
    }
}

impl Blamed<'_> {
    /// The name of the cause when a [`Culprit`] is blamed.
    pub const WORKLOAD: &'static str = "workload";

    /// The cause, as JSON and the exported series name it.
    pub fn cause(self) -> &'static str {
        match self {
            Self::Culprit(_) => Self::WORKLOAD,
            Self::Cause(field) => field.cause().or(field.label()).unwrap_or_default(),
        }
    }
}
