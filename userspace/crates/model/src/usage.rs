//! What one cgroup or workload used over some stretch of time, and how such amounts add up.

use super::field_values::FieldValues;
use super::fields::Origin;
use super::{Field, Resource};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The fields that were measured. Any other is absent.
    values: FieldValues,
    /// When the gauges among them were read, if there are any.
    pub gauges_mono_ns: u64,
    /// The waits that ended in this stretch, by bucket. Zeros at the end may be left off.
    pub waits: Vec<u64>,
    /// By position in the list of events. Those at the end may be left off.
    pub events: Vec<EventCount>,
    /// The time in which the events happened. It is the CPU time, except on a quiet CPU, whose
    /// counts arrive only when a slice ends, and for a package, where it is the interval.
    pub charged_ns: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EventCount {
    pub count: u64,
    /// The time during which it was really counted.
    pub counted_ns: u64,
    /// The time that the overhead budget left unread, and that the kernel's count already stands
    /// for. It is zero once the count has been scaled to an estimate, as it is in every row.
    pub imputed_ns: u64,
}

impl Usage {
    /// The usage of a workload that only ran and waited.
    pub fn of(cpu_ns: u64, wait_ns: u64) -> Self {
        let fields = [(Field::CpuNs, cpu_ns), (Field::WaitNs, wait_ns)];
        Self { charged_ns: cpu_ns, ..Self::from_iter(fields) }
    }

    pub fn with_room_for(fields: usize) -> Self {
        let mut usage = Self::default();
        usage.values.reserve_for(fields);
        usage
    }

    /// `None` if it was not measured.
    pub fn get(&self, field: Field) -> Option<u64> {
        self.values.get(field)
    }

    /// For arithmetic on the scheduler's fields, which every workload has.
    pub fn or_zero(&self, field: Field) -> u64 {
        self.get(field).unwrap_or(0)
    }

    pub fn cpu_ns(&self) -> u64 {
        self.or_zero(Field::CpuNs)
    }

    pub fn wait_ns(&self) -> u64 {
        self.or_zero(Field::WaitNs)
    }

    pub fn wait_count(&self) -> u64 {
        self.waits.iter().copied().fold(0, u64::saturating_add)
    }

    /// The share of the waits that were measured one by one. `None` if there were none.
    pub fn wait_coverage(&self) -> Option<f64> {
        let all = self.wait_count();
        let skipped = self.or_zero(Field::SkippedWaits);
        (all != 0).then(|| all.saturating_sub(skipped) as f64 / all as f64)
    }

    pub fn switches(&self) -> u64 {
        self.or_zero(Field::VoluntarySwitches) + self.or_zero(Field::InvoluntarySwitches)
    }

    /// `None` makes the field absent.
    pub fn set(&mut self, field: Field, value: impl Into<Option<u64>>) {
        match value.into() {
            Some(value) => *self.values.entry(field) = value,
            None => self.values.remove(field),
        }
    }

    /// Makes the field present, even if `amount` is zero. Sums saturate, so that a total can never
    /// run backwards.
    pub fn increase(&mut self, field: Field, amount: u64) {
        add_to(self.values.entry(field), amount);
    }

    pub fn iter(&self) -> impl Iterator<Item = (Field, u64)> {
        self.values.iter()
    }

    /// The fields that the opt-in sources gave.
    pub fn resources(&self) -> impl Iterator<Item = (Field, u64)> {
        self.iter().filter(|(field, _)| field.origin() == Origin::OptInSource)
    }

    /// Whether any sum among the fields has advanced.
    pub fn has_advanced(&self) -> bool {
        self.iter().any(|(field, value)| !field.is_gauge() && value != 0)
    }

    /// The time stalled, summed over all resources.
    pub fn stall_ns(&self) -> u64 {
        let stalls_ns = Resource::ALL.map(|resource| self.or_zero(resource.total()));
        stalls_ns.into_iter().fold(0, u64::saturating_add)
    }

    /// The time for which it wanted to run and could not: its waits, its stalls and its pauses.
    pub fn lost_ns(&self) -> u64 {
        self.wait_ns().saturating_add(self.stall_ns()).saturating_add(self.or_zero(Field::PausedNs))
    }

    /// How many of its processes were killed for memory or crashed. Any number of refused forks count
    /// as one more, since a program may retry without a pause.
    pub fn failures(&self) -> u64 {
        let ended = self.or_zero(Field::OomKills).saturating_add(self.or_zero(Field::Crashes));
        ended.saturating_add(self.or_zero(Field::RefusedForks).min(1))
    }

    /// Whether anything ran, waited, stalled, was paused or owed a reply, or an opt-in source gave a value.
    pub fn is_active(&self) -> bool {
        self.cpu_ns() != 0
            || self.charged_ns != 0
            || self.wait_ns() != 0
            || self.wait_count() != 0
            || self.iter().any(|(field, _)| {
                !matches!(field.origin(), Origin::Scheduler | Origin::Budget | Origin::CpuQuota)
            })
    }

    /// An event's count, or `None` if it was never counted.
    pub fn event(&self, index: usize) -> Option<EventCount> {
        self.events.get(index).copied().filter(|event| event.counted_ns != 0)
    }

    /// The share of the time in which `event` was really counted.
    pub fn coverage(&self, event: EventCount) -> f64 {
        event.counted_ns as f64 / self.charged_ns.max(event.counted_ns) as f64
    }

    /// Sums add up. Gauges that were read at the same time belong to different cgroups, and add up too.
    /// Otherwise the later gauges replace the earlier. The order of additions does not matter.
    pub fn add(&mut self, other: &Self) {
        if other.gauges_mono_ns > self.gauges_mono_ns {
            self.replace_gauges(other.gauges_mono_ns);
        }
        if other.gauges_mono_ns == self.gauges_mono_ns {
            self.values.add(&other.values);
        } else {
            for (field, amount) in other.iter() {
                if !field.is_gauge() {
                    self.increase(field, amount);
                }
            }
        }
        add_to(&mut self.charged_ns, other.charged_ns);
        for (sum, more) in paired(&mut self.waits, &other.waits) {
            add_to(sum, *more);
        }
        for (sum, more) in paired(&mut self.events, &other.events) {
            add_to(&mut sum.count, more.count);
            add_to(&mut sum.counted_ns, more.counted_ns);
            add_to(&mut sum.imputed_ns, more.imputed_ns);
        }
    }

    /// Removes the gauges, to make way for those of the reading at `mono_ns`.
    pub fn replace_gauges(&mut self, mono_ns: u64) {
        self.gauges_mono_ns = mono_ns;
        for field in self.values.fields() {
            if field.is_gauge() {
                self.values.remove(field);
            }
        }
    }

    /// Like [`add`](Self::add), with nothing to copy if this is still empty.
    pub fn absorb(&mut self, other: Self) {
        if *self == Self::default() { *self = other } else { self.add(&other) }
    }

    /// A copy with `change` applied to every sum. Gauges stay as they are.
    pub fn map_sums(&self, change: impl Fn(u64) -> u64) -> Self {
        let mut usage = self.clone();
        for (field, value) in usage.values.iter_mut() {
            if !field.is_gauge() {
                *value = change(*value);
            }
        }
        for count in &mut usage.waits {
            *count = change(*count);
        }
        for event in &mut usage.events {
            event.count = change(event.count);
            event.counted_ns = change(event.counted_ns);
        }
        usage.charged_ns = change(usage.charged_ns);
        usage
    }
}

impl FromIterator<(Field, u64)> for Usage {
    fn from_iter<I: IntoIterator<Item = (Field, u64)>>(pairs: I) -> Self {
        let pairs = pairs.into_iter();
        let mut usage = Self::with_room_for(pairs.size_hint().0);
        for (field, value) in pairs {
            usage.increase(field, value);
        }
        usage
    }
}

impl EventCount {
    pub fn new(count: u64, counted_ns: u64) -> Self {
        Self { count, counted_ns, imputed_ns: 0 }
    }
}

/// `value * numerator / denominator`, without overflow on the way. It is zero if `denominator` is.
pub fn rescale(value: u64, numerator: u64, denominator: u64) -> u64 {
    let scaled = (u128::from(value) * u128::from(numerator)).checked_div(denominator.into());
    scaled.unwrap_or(0).try_into().unwrap_or(u64::MAX)
}

fn add_to(sum: &mut u64, more: u64) {
    *sum = sum.saturating_add(more);
}

/// Lengthens `sums` to match `more`, and pairs them.
fn paired<'a, T: Clone + Default>(
    sums: &'a mut Vec<T>,
    more: &'a [T],
) -> impl Iterator<Item = (&'a mut T, &'a T)> {
    if sums.len() < more.len() {
        sums.reserve_exact(more.len() - sums.len());
        sums.resize(more.len(), T::default());
    }
    sums.iter_mut().zip(more)
}

/// Rounds a sampled time to within 0.4%, which is far finer than the samples are.
/// The low bits are noise, and would take a sixth of a busy host's compressed history.
pub fn round_estimate(ns: u64) -> u64 {
    const SIGNIFICANT_BITS: u32 = 8;
    let bits = ns.checked_ilog2().unwrap_or(0) + 1;
    let step = 1 << bits.saturating_sub(SIGNIFICANT_BITS);
    ns.saturating_add(step / 2) / step * step
}

#[cfg(test)]
mod tests {
    use super::Field::*;
    use super::*;

    #[test]
    fn sums_add_up_and_only_the_latest_readings_gauges_do() {
        let at = |gauges_mono_ns, pairs: &[_]| Usage {
            gauges_mono_ns,
            ..pairs.iter().copied().collect()
        };
        let parts = [
            at(1, &[(Reads, 1), (RssBytes, 100), (LlcBytes, 7)]),
            at(2, &[(Reads, 2), (RssBytes, 20)]),
            at(2, &[(Writes, 0), (RssBytes, 3)]),
        ];
        for order in [[0, 1, 2], [1, 0, 2], [2, 1, 0]] {
            let mut total = Usage::default();
            for index in order {
                total.add(&parts[index]);
            }
            assert_eq!(total, at(2, &[(Reads, 3), (Writes, 0), (RssBytes, 23)]));
        }
    }

    #[test]
    fn adding_a_usage_to_itself_doubles_every_sum() {
        let usage = Usage {
            waits: vec![1, 0, 2],
            events: vec![EventCount::new(3, 4)],
            charged_ns: 5,
            ..Field::ALL.iter().copied().filter(|field| !field.is_gauge()).zip(6..).collect()
        };
        let mut twice = usage.clone();
        twice.add(&usage);
        assert_eq!(twice, usage.map_sums(|sum| 2 * sum));
        assert_eq!((twice.cpu_ns(), twice.wait_count(), twice.charged_ns), (12, 6, 10));
    }

    #[test]
    fn any_time_wait_or_resource_makes_a_usage_active() {
        let quiet = || Usage::from_iter([(CpuNs, 0), (CausedNs, 1), (QuotaThrottledNs, 1)]);
        assert!(!quiet().is_active());
        let changes: [fn(&mut Usage); 6] = [
            |usage| usage.set(PausedNs, 1),
            |usage| usage.set(CpuNs, 1),
            |usage| usage.set(WaitNs, 1),
            |usage| usage.set(Reads, 0),
            |usage| usage.charged_ns = 1,
            |usage| usage.waits = vec![0, 1],
        ];
        for change in changes {
            let mut usage = quiet();
            change(&mut usage);
            assert!(usage.is_active(), "{usage:?}");
        }
    }
}
