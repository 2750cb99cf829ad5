//! The few culprits that have a series of their own in one workload's blame.
//!
//! A culprit keeps its slot, and its total only grows, until it has gone quiet or a much
//! heavier one needs the slot. Culprits without a slot are summed as `other_workloads`.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use cgmeter_model::{Awaited, Basis, LossKind, Row, Usage, Workload};

/// How much of a slot's weight is left after each interval of waiting.
const DECAY: f64 = 0.75;

/// A newcomer must outweigh the lightest slot this many times, so that equals do not
/// displace each other by turns.
const MARGIN: f64 = 2.0;

/// A slot lighter than this has been quiet for tens of intervals.
const QUIET_NS: f64 = 100.0;

/// A displaced culprit stays until its stale marker is delivered. So that an outage cannot pile
/// those up, all the slots together are at most this many times the limit.
const MOST_SLOTS_FACTOR: usize = 2;

/// A sample now and then finds every peer of a healthy service. Only one that is waited for during this
/// share of an interval is worth a series.
const LEAST_REPLY_SHARE: f64 = 0.1;

/// One workload's culprits, for each kind of time that it has lost.
#[derive(Default)]
pub struct ExportedCulprits(BTreeMap<LossKind, CulpritSlots>);

#[derive(Default)]
struct CulpritSlots {
    slots: Vec<CulpritSlot>,
}

/// All that a series says of a culprit. Workloads that share it share a slot.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CulpritLabel {
    pub name: String,
    pub namespace: Option<String>,
    /// It is present for a peer that is no workload, whose name is then its address.
    pub port: Option<String>,
    pub loss: LossKind,
    /// A guess has a series of its own, so that a query can leave it out.
    pub is_inferred: bool,
}

struct CulpritSlot {
    series: CulpritSeries,
    /// The part of the total that the receiver has.
    delivered_ns: u64,
    /// A running mean of the time that the culprit makes the workload lose in an interval.
    weight_ns: f64,
}

/// One culprit's series. It has a start of its own, as a culprit can leave and return.
#[derive(Clone, Debug)]
pub struct CulpritSeries {
    pub label: CulpritLabel,
    pub start_mono_ns: u64,
    pub total_ns: u64,
    pub needs_zero: bool,
    /// Whether the culprit has lost its slot.
    pub is_stale: bool,
}

impl ExportedCulprits {
    /// Adds a row's culprits. The time of those that get none of the `limit` slots is added to
    /// `unsent`, as that of other workloads.
    pub fn add(&mut self, row: &Row, limit: usize, start_mono_ns: u64, unsent: &mut Usage) {
        for loss in LossKind::all() {
            let is_inferred = row.basis_of(loss) == Basis::Inferred;
            let mut culprits = Vec::new();
            for (workload, lost_ns) in row.culprits_of(loss) {
                culprits.push((CulpritLabel::of(workload, loss, is_inferred), lost_ns));
            }
            if loss == LossKind::Reply {
                culprits.extend(row.details.awaited().iter().filter_map(CulpritLabel::of_address));
                culprits.retain(|(_, lost_ns)| row.share(*lost_ns) >= LEAST_REPLY_SHARE);
                culprits.sort_by_key(|(_, lost_ns)| Reverse(*lost_ns));
            }
            if culprits.is_empty() && !self.0.contains_key(&loss) {
                continue;
            }
            if matches!(loss, LossKind::Quota | LossKind::Reply) && !culprits.is_empty() {
                // The row's field, which `unsent` has already, includes the culprits' parts.
                let named_ns = culprits.iter().map(|(_, ns)| *ns).fold(0, u64::saturating_add);
                unsent.set(loss.others(), unsent.or_zero(loss.others()).saturating_sub(named_ns));
            }
            let unnamed_ns = self.0.entry(loss).or_default().add(culprits, limit, start_mono_ns);
            if unnamed_ns != 0 {
                unsent.increase(loss.others(), unnamed_ns);
            }
        }
    }

    pub fn series(&self) -> Vec<CulpritSeries> {
        self.0.values().flat_map(CulpritSlots::series).collect()
    }

    /// Records that the receiver has these series.
    pub fn confirm(&mut self, series: &[CulpritSeries]) {
        for slots in self.0.values_mut() {
            slots.confirm(series);
        }
    }

    /// Begins each series anew, with what has not been delivered.
    pub fn restart(&mut self, start_mono_ns: u64) {
        for slots in self.0.values_mut() {
            slots.restart(start_mono_ns);
        }
    }

    pub fn skip_initial_zeros(&mut self) {
        for slot in self.0.values_mut().flat_map(|of_kind| &mut of_kind.slots) {
            slot.series.needs_zero = false;
        }
    }
}

impl CulpritSlots {
    /// Adds an interval's culprits, heaviest first, and returns the time of those that got none of
    /// the `limit` slots. A new series would begin at `start_mono_ns`.
    fn add(&mut self, culprits: Vec<(CulpritLabel, u64)>, limit: usize, start_mono_ns: u64) -> u64 {
        for slot in &mut self.slots {
            slot.weight_ns *= DECAY;
        }
        // Culprits with a slot get this interval's weight before any newcomer is compared with
        // them.
        let mut newcomers = Vec::new();
        for (label, lost_ns) in culprits {
            if !self.add_to_slot(&label, lost_ns) {
                newcomers.push((label, lost_ns));
            }
        }
        for slot in self.slots.iter_mut().filter(|slot| slot.weight_ns < QUIET_NS) {
            slot.series.is_stale = true;
        }
        let mut unnamed_ns = 0;
        for (label, lost_ns) in newcomers {
            if self.slots.iter().all(|slot| slot.series.label != label)
                && self.make_room(lost_ns, limit)
            {
                let series = CulpritSeries {
                    label: label.clone(),
                    start_mono_ns,
                    total_ns: 0,
                    needs_zero: true,
                    is_stale: false,
                };
                self.slots.push(CulpritSlot {
                    series,
                    delivered_ns: 0,
                    weight_ns: lost_ns as f64 * DECAY,
                });
            }
            if !self.add_to_slot(&label, lost_ns) {
                unnamed_ns += lost_ns;
            }
        }
        unnamed_ns
    }

    /// The series to send. A culprit that has lost its slot gets a stale marker only once the
    /// receiver has its final value.
    fn series(&self) -> Vec<CulpritSeries> {
        let to_send = |CulpritSlot { series, delivered_ns, .. }: &CulpritSlot| CulpritSeries {
            is_stale: series.is_stale && series.total_ns == *delivered_ns,
            ..series.clone()
        };
        self.slots.iter().map(to_send).collect()
    }

    fn confirm(&mut self, all_series: &[CulpritSeries]) {
        self.slots.retain_mut(|slot| {
            let Some(sent) = all_series.iter().find(|sent| sent.label == slot.series.label) else {
                return true;
            };
            slot.delivered_ns = sent.total_ns;
            slot.series.needs_zero = false;
            !sent.is_stale
        });
    }

    fn restart(&mut self, start_mono_ns: u64) {
        for CulpritSlot { series, delivered_ns, .. } in &mut self.slots {
            series.total_ns -= std::mem::take(delivered_ns);
            series.start_mono_ns = start_mono_ns;
            series.needs_zero = true;
        }
    }

    /// Returns whether `label` has a slot to add to.
    fn add_to_slot(&mut self, label: &CulpritLabel, lost_ns: u64) -> bool {
        let mut slots = self.slots.iter_mut();
        let Some(slot) = slots.find(|slot| !slot.series.is_stale && slot.series.label == *label)
        else {
            return false;
        };
        slot.series.total_ns += lost_ns;
        slot.weight_ns += lost_ns as f64 * (1.0 - DECAY);
        true
    }

    /// Returns whether a newcomer that caused `lost_ns` can have a slot, and displaces the lightest
    /// culprit if it must.
    fn make_room(&mut self, lost_ns: u64, limit: usize) -> bool {
        if self.slots.len() >= MOST_SLOTS_FACTOR * limit || (lost_ns as f64) < QUIET_NS {
            return false;
        }
        let occupied: Vec<_> = self.slots.iter_mut().filter(|slot| !slot.series.is_stale).collect();
        if occupied.len() < limit {
            return true;
        }
        let lightest = occupied.into_iter().min_by(|a, b| a.weight_ns.total_cmp(&b.weight_ns));
        match lightest {
            Some(slot) if lost_ns as f64 > MARGIN * slot.weight_ns => {
                slot.series.is_stale = true;
                true
            }
            _ => false,
        }
    }
}

impl CulpritLabel {
    fn of(workload: &Workload, loss: LossKind, is_inferred: bool) -> Self {
        let namespace = workload.attribute("k8s.namespace.name").map(String::from);
        Self { name: workload.name.clone(), namespace, port: None, loss, is_inferred }
    }

    /// A peer that is no workload, and the time for which it was waited for.
    fn of_address(Awaited { peer, waits, .. }: &Awaited) -> Option<(Self, u64)> {
        let address = peer.address().filter(|_| waits.ns != 0)?;
        let label = Self {
            name: address.ip().to_string(),
            namespace: None,
            port: Some(address.port().to_string()),
            loss: LossKind::Reply,
            is_inferred: false,
        };
        Some((label, waits.ns))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Adds one interval, in milliseconds, to two slots. Expects the wait
    /// left unnamed, then each series as `name total`, and any stale marker.
    fn check(slots: &mut CulpritSlots, culprits: &[(&str, u64)], unnamed: u64, expected: &[&str]) {
        const MS: u64 = 1_000_000;
        let culprit = |&(name, ms): &(&str, u64)| {
            (
                CulpritLabel {
                    name: name.into(),
                    namespace: None,
                    port: None,
                    loss: LossKind::Wait,
                    is_inferred: false,
                },
                ms * MS,
            )
        };
        let culprits: Vec<_> = culprits.iter().map(culprit).collect();
        assert_eq!(slots.add(culprits, 2, 0), unnamed * MS);
        let all_series = slots.series();
        let describe = |series: &CulpritSeries| {
            format!(
                "{} {}{}",
                series.label.name,
                series.total_ns / MS,
                if series.is_stale { " stale" } else { "" }
            )
        };
        assert_eq!(all_series.iter().map(describe).collect::<Vec<_>>(), expected);
        slots.confirm(&all_series);
    }

    #[test]
    fn a_heavy_newcomer_displaces_the_quietest_and_an_equal_does_not() {
        let slots = &mut CulpritSlots::default();
        check(slots, &[("a", 30), ("b", 10), ("c", 9)], 9, &["a 30", "b 10"]);
        check(slots, &[("a", 30), ("c", 12), ("b", 10)], 12, &["a 60", "b 20"]);
        check(slots, &[("d", 90), ("a", 30)], 0, &["a 90", "b 20 stale", "d 90"]);
        check(slots, &[("b", 500)], 0, &["a 90 stale", "d 90", "b 500"]);
    }

    #[test]
    fn a_sibling_a_holder_and_a_guess_have_series_and_the_throttled_time_still_adds_up() {
        use cgmeter_model::{Field, RelationKind, Resource};
        use cgmeter_testing::incidents::{related, row};

        let app = row("/app", &[(Field::BlameThrottledNs, 500)]);
        let app = related(app, RelationKind::Quota, "/sidecar", 450);
        let app = related(app, RelationKind::Lock, "/cron", 70);
        let mut app = related(app, RelationKind::Stall(Resource::Disk), "/backup", 30);
        app.details.findings_mut().guessed.push(Resource::Disk);
        let mut culprits = ExportedCulprits::default();
        let mut unsent = app.usage.clone();
        culprits.add(&app, 5, 0, &mut unsent);
        assert_eq!(unsent.get(Field::BlameThrottledNs), Some(50_000_000));
        let describe = |series: &CulpritSeries| {
            let point = crate::metrics::culprit(series);
            let values = Vec::from_iter(point.attributes().map(|(_, value)| value));
            format!("{} {} {}", point.metric.name, values.join(" "), series.total_ns / 1_000_000)
        };
        let expected = [
            "cgmeter.sched.blame.time throttled sidecar 450",
            "cgmeter.stall.blame.time disk workload backup inferred 30",
            "cgmeter.lock.wait.time cron 70",
        ];
        assert_eq!(Vec::from_iter(culprits.series().iter().map(describe)), expected);
    }

    #[test]
    fn namesakes_share_a_series() {
        check(&mut CulpritSlots::default(), &[("web", 2), ("web", 1)], 0, &["web 3"]);
    }

    #[test]
    fn a_culprit_that_stays_quiet_is_let_go() {
        let slots = &mut CulpritSlots::default();
        check(slots, &[("a", 1)], 0, &["a 1"]);
        for _ in 0..32 {
            check(slots, &[], 0, &["a 1"]);
        }
        check(slots, &[], 0, &["a 1 stale"]);
        check(slots, &[], 0, &[]);
    }

    #[test]
    fn a_peer_elsewhere_has_a_series_by_its_address_and_is_not_counted_twice() {
        let row = &cgmeter_testing::incidents::waiting_for_a_peer().rows[0];
        let mut unsent = row.usage.clone();
        let mut culprits = ExportedCulprits::default();
        culprits.add(row, 5, 0, &mut unsent);
        assert_eq!(unsent.get(LossKind::Reply.others()), Some(0));
        let series = &culprits.series()[0];
        let point = crate::metrics::culprit(series);
        assert_eq!(
            (point.metric.name, series.total_ns),
            ("cgmeter.reply.wait.time", 7_000_000_000)
        );
        let expected = [("server.address", "10.0.3.7"), ("server.port", "5432")];
        assert_eq!(Vec::from_iter(point.attributes()), expected);
    }
}
