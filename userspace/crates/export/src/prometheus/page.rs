//! Which workloads `/metrics` shows, and with what totals.
//!
//! A scrape has no timestamps, so its values are taken to be current. Totals that rose in steps,
//! once an interval, would give wrong rates at any other scrape period. So each total is shown as
//! it stood one interval ago, interpolated between two readings.
//!
//! An ended workload stays for a while, and its totals run on if its path is made again. If too
//! many have ended, some are evicted. What no scrape has seen of their usage is added to
//! `overflow`, so that sums stay exact.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use cgmeter_model::{Field, Interval, Key, Resource, Usage, Workload, rescale};

use crate::Temporality;
use crate::ledger::{Ledger, PendingExport, SeriesKey, series_key};

/// How long an ended workload stays, so that a scrape each minute sees its final values.
const LINGER_NS: u64 = 90_000_000_000;

/// The most ended workloads to show. Each takes up to 14 kB of the page.
const MOST_ENDED: usize = 1000;

/// Prometheus looks back no further for a series' last sample.
const LONGEST_SCRAPE_PERIOD_NS: u64 = 300_000_000_000;

/// The most scrapers to remember, which bounds the memory. Past it, all of them are forgotten.
const MOST_SCRAPERS: usize = 64;

pub struct ShownWorkloads {
    ledger: Ledger,
    shown: BTreeMap<SeriesKey, ShownWorkload>,
    /// When the last interval arrived, and its length.
    arrived_mono_ns: u64,
    interval_ns: u64,
    /// When each scraper last came.
    scrapers: HashMap<IpAddr, u64>,
    /// The usage of evicted workloads, which is added to `overflow`.
    evicted: Option<Usage>,
    pub evictions: u64,
}

struct ShownWorkload {
    previous: Option<Arc<PendingExport>>,
    latest: Arc<PendingExport>,
    appeared_mono_ns: u64,
    ended_mono_ns: Option<u64>,
    /// The workload stays at least until then, for the scrapers that were given its zeros.
    awaited_until_mono_ns: u64,
    /// Its usage that the last scrape did not show. `None` if that is all of it.
    unscraped: Option<Box<Usage>>,
}

/// One workload in one scrape. Its sums are interpolated between `from`, or zero, and `to`.
pub struct Scraped {
    pub from: Option<Arc<PendingExport>>,
    pub to: Arc<PendingExport>,
    /// The sums have come `elapsed_ns / interval_ns` of the way.
    elapsed_ns: u64,
    interval_ns: u64,
}

impl ShownWorkloads {
    pub fn new(capacity: usize, most_culprits: usize) -> Self {
        let ledger = Ledger::new(Temporality::Cumulative, capacity + MOST_ENDED, most_culprits);
        Self {
            ledger,
            shown: BTreeMap::new(),
            arrived_mono_ns: 0,
            interval_ns: 0,
            scrapers: HashMap::new(),
            evicted: None,
            evictions: 0,
        }
    }

    /// Adds an interval, and calls `on_export` with every workload's new totals.
    pub fn absorb(
        &mut self,
        interval: &Interval,
        now_mono_ns: u64,
        mut on_export: impl FnMut(&PendingExport),
    ) {
        self.arrived_mono_ns = now_mono_ns;
        self.interval_ns = interval.span.ns().max(1);
        // The page has no timestamps, so a fixed clock keeps a step of the real one from restarting
        // series.
        self.ledger.absorb_as_of(interval, Default::default());
        while let Some(export) = self.ledger.check_out() {
            self.ledger.confirm_totals(&export);
            on_export(&export);
            let latest = Arc::new(export);
            let shown = self.shown.entry(series_key(&latest.workload));
            let shown =
                shown.and_modify(|shown| shown.advance(&latest)).or_insert_with(|| ShownWorkload {
                    previous: None,
                    latest,
                    appeared_mono_ns: now_mono_ns,
                    ended_mono_ns: None,
                    awaited_until_mono_ns: 0,
                    unscraped: None,
                });
            if !shown.latest.ended {
                shown.ended_mono_ns = None;
            } else if !shown.latest.is_stale || shown.ended_mono_ns.is_none() {
                // The workload has just ended, or it has run and ended again within this interval.
                shown.ended_mono_ns = Some(now_mono_ns);
            }
        }
        self.prune(now_mono_ns);
    }

    /// Every workload, for one scrape. A `scraper` gets zeros for those that have appeared since it
    /// last came, or `increase()` would miss all that they did before it first saw them.
    pub fn scrape(&mut self, scraper: Option<IpAddr>, now_mono_ns: u64) -> Vec<Scraped> {
        if self.scrapers.len() >= MOST_SCRAPERS {
            self.scrapers.clear();
        }
        let last_scrape_mono_ns = scraper
            .and_then(|address| self.scrapers.insert(address, now_mono_ns))
            .unwrap_or(now_mono_ns);
        let period_ns = now_mono_ns - last_scrape_mono_ns;
        let interval_ns = self.interval_ns;
        let since_arrival_ns = now_mono_ns.saturating_sub(self.arrived_mono_ns).min(interval_ns);
        let mut all = Vec::with_capacity(self.shown.len());
        for shown in self.shown.values_mut() {
            let to = shown.latest.clone();
            let is_new_to_scraper = shown.appeared_mono_ns > last_scrape_mono_ns
                && period_ns <= LONGEST_SCRAPE_PERIOD_NS;
            if is_new_to_scraper {
                // The scraper's next visit may be up to half a period late.
                let next_scrape_mono_ns = now_mono_ns + period_ns + period_ns / 2;
                shown.awaited_until_mono_ns = shown.awaited_until_mono_ns.max(next_scrape_mono_ns);
                shown.unscraped = None;
                all.push(Scraped { from: None, to, elapsed_ns: 0, interval_ns });
            } else {
                let elapsed_ns = if to.ended { interval_ns } else { since_arrival_ns };
                let not_shown = |sum| sum - rescale(sum, elapsed_ns, interval_ns);
                shown.unscraped = Some(to.recent.map_sums(not_shown).into());
                all.push(Scraped { from: shown.previous.clone(), to, elapsed_ns, interval_ns });
            }
        }
        if let Some(evicted) = &self.evicted {
            add_to_overflow(&mut all, evicted);
        }
        all
    }

    /// Drops the workloads that ended long ago. If too many ended ones are left, it evicts those
    /// that ran, waited and stalled least. Any that had a process killed go last.
    fn prune(&mut self, now_mono_ns: u64) {
        let mut ended = Vec::new();
        for shown in self.shown.values() {
            let Some(ended_mono_ns) = shown.ended_mono_ns else { continue };
            let stays_until_mono_ns = shown.awaited_until_mono_ns.max(ended_mono_ns + LINGER_NS);
            let is_expired = stays_until_mono_ns <= now_mono_ns;
            ended.push((is_expired, shown.latest.clone()));
        }
        ended.sort_by_cached_key(|(is_expired, export)| {
            let total = &export.total;
            let has_kill = total.or_zero(Field::OomKills) != 0;
            let active_ns = (total.cpu_ns() + total.wait_ns()).saturating_add(total.stall_ns());
            (*is_expired, Reverse((has_kill, active_ns)))
        });
        for (rank, (is_expired, export)) in ended.into_iter().enumerate() {
            if rank < MOST_ENDED && !is_expired {
                continue;
            }
            self.ledger.close(&export);
            let removed = self.shown.remove(&series_key(&export.workload));
            if !is_expired && let Some(shown) = removed {
                self.evict(shown.unscraped.as_deref().unwrap_or(&export.total));
            }
        }
    }

    fn evict(&mut self, usage: &Usage) {
        self.evictions += 1;
        let evicted = self.evicted.get_or_insert_default();
        evicted.add(usage);
        // The series of the workload's named culprits go with it, so their time becomes other
        // workloads'.
        let unnamed_ns: u64 = Field::BLAME.map(|cause| usage.or_zero(cause)).iter().sum();
        evicted.increase(Field::BlameOthersNs, usage.wait_ns().saturating_sub(unnamed_ns));
        for resource in Resource::ALL {
            let unnamed_ns: u64 = resource.causes().map(|cause| usage.or_zero(cause)).sum();
            let named_ns = usage.or_zero(resource.total()).saturating_sub(unnamed_ns);
            if named_ns != 0 {
                evicted.increase(resource.others(), named_ns);
            }
        }
    }
}

impl ShownWorkload {
    fn advance(&mut self, latest: &Arc<PendingExport>) {
        let previous = std::mem::replace(&mut self.latest, latest.clone());
        // A total that is about to outgrow its integer starts again from zero.
        let is_same_series = previous.start_mono_ns == latest.start_mono_ns;
        self.previous = if is_same_series { Some(previous) } else { None };
        if let Some(unscraped) = &mut self.unscraped {
            unscraped.add(&latest.recent);
        }
    }
}

impl Scraped {
    /// What to show of a sum that has gone from `from` to `to`.
    pub fn between(&self, from: u64, to: u64) -> u64 {
        from.min(to) + rescale(to.saturating_sub(from), self.elapsed_ns, self.interval_ns)
    }

    /// How far the sums have come, from 0 to 1.
    pub fn fraction(&self) -> f64 {
        self.elapsed_ns as f64 / self.interval_ns as f64
    }
}

fn add_to_overflow(all: &mut Vec<Scraped>, evicted: &Usage) {
    let zeros = PendingExport::of_totals(Workload::new(Key::Overflow).into(), Usage::default());
    let zeros = Arc::new(zeros);
    let at = match all.iter().position(|scraped| scraped.to.workload.key == Key::Overflow) {
        Some(at) => at,
        None => {
            all.push(Scraped { from: None, to: zeros.clone(), elapsed_ns: 1, interval_ns: 1 });
            all.len() - 1
        }
    };
    let Scraped { from, to, .. } = &mut all[at];
    for export in [from.get_or_insert(zeros), to] {
        Arc::make_mut(export).total.add(evicted);
    }
}

#[cfg(test)]
mod tests {
    use cgmeter_model::{Row, Span};
    use cgmeter_testing::sample::cgroup;

    use super::*;

    const SECOND: u64 = 1_000_000_000;
    const SCRAPER: Option<IpAddr> = Some(IpAddr::V4(std::net::Ipv4Addr::LOCALHOST));

    /// The `n`th interval of ten seconds arrives, with each row's path, CPU time and whether it
    /// ended.
    fn absorb(shown: &mut ShownWorkloads, n: u64, rows: &[(&str, u64, bool)]) {
        let span = Span { start_mono_ns: 10 * n * SECOND, end_mono_ns: 10 * (n + 1) * SECOND };
        let row = |&(path, cpu_ns, ended): &(&str, u64, bool)| Row {
            ended,
            ..Row::new(cgroup(path), span, Usage::of(cpu_ns, 0))
        };
        let interval =
            Interval { span, rows: rows.iter().map(row).collect(), ..Interval::default() };
        shown.absorb(&interval, span.end_mono_ns, |_| ());
    }

    fn cpu_ns(
        shown: &mut ShownWorkloads,
        scraper: Option<IpAddr>,
        at_s: u64,
    ) -> BTreeMap<Key, u64> {
        let value = |scraped: Scraped| {
            let from = scraped.from.as_ref().map_or(0, |from| from.total.cpu_ns());
            (scraped.to.workload.key.clone(), scraped.between(from, scraped.to.total.cpu_ns()))
        };
        shown.scrape(scraper, at_s * SECOND).into_iter().map(value).collect()
    }

    #[test]
    fn a_steady_load_rises_steadily_between_intervals() {
        let mut shown = ShownWorkloads::new(10, 0);
        for at_s in 10..50 {
            if at_s % 10 == 0 {
                absorb(&mut shown, at_s / 10 - 1, &[("/a", 100, false)]);
            }
            assert_eq!(cpu_ns(&mut shown, None, at_s).pop_first().unwrap().1, 10 * (at_s - 10));
        }
        assert_eq!(
            cpu_ns(&mut shown, None, 99).pop_first().unwrap().1,
            400,
            "it never guesses ahead"
        );
    }

    #[test]
    fn a_scraper_sees_a_service_start_from_zero_and_run_on_over_its_restarts_and_then_end() {
        let mut shown = ShownWorkloads::new(10, 0);
        let mut seen = Vec::new();
        cpu_ns(&mut shown, SCRAPER, 1);
        for (n, cpu) in (0..).zip([3, 0, 6, 12, 0, 0, 0, 0, 0, 0, 0, 0, 0]) {
            absorb(&mut shown, n, &Vec::from_iter((cpu != 0).then_some(("/timer", cpu, true))));
            seen.extend(cpu_ns(&mut shown, SCRAPER, 10 * n + 11).into_values());
        }
        assert_eq!(seen, [0, 3, 9, 21, 21, 21, 21, 21, 21, 21, 21, 21]);
    }

    #[test]
    fn an_ended_workload_waits_for_the_scraper_that_got_its_zero() {
        let mut shown = ShownWorkloads::new(10, 0);
        let mut seen = Vec::new();
        cpu_ns(&mut shown, SCRAPER, 9);
        for n in 0..30 {
            absorb(&mut shown, n, &Vec::from_iter((n == 0).then_some(("/timer", 7, true))));
            if n % 8 == 7 {
                seen.extend(cpu_ns(&mut shown, SCRAPER, 10 * n + 19).into_values());
            }
        }
        assert_eq!(seen, [0, 7]);
    }

    #[test]
    fn a_flood_of_ended_workloads_does_not_evict_one_that_was_killed_or_stalled() {
        let span = Span { start_mono_ns: 0, end_mono_ns: SECOND };
        let row = |path: &str, figure| Row {
            ended: true,
            ..Row::new(cgroup(path), span, Usage::from_iter([figure]))
        };
        let mut rows =
            Vec::from_iter((0..MOST_ENDED).map(|n| row(&format!("/{n}"), (Field::CpuNs, 100))));
        rows.push(row("/killed", (Field::OomKills, 1)));
        rows.push(row("/stalled", (Field::DiskStallNs, 200)));
        let mut shown = ShownWorkloads::new(10_000, 0);
        shown.absorb(&Interval { span, rows, ..Interval::default() }, SECOND, |_| ());
        let scraped = cpu_ns(&mut shown, None, 2);
        for path in ["/killed", "/stalled"] {
            assert!(scraped.contains_key(&cgroup(path).key), "{path}");
        }
    }

    /// A back end that keeps the last value of each series, and scrapes after some intervals.
    #[test]
    fn past_the_limit_ended_workloads_leave_the_page_and_the_sum_stays_exact() {
        let mut shown = ShownWorkloads::new(10_000, 0);
        let mut stored = BTreeMap::new();
        for (n, is_scraped) in (0..).zip([true, false, true, false, true]) {
            // Half live for the first four intervals, and the others for one of those.
            let numbers = 0..if n < 4 { 3000 } else { 0 };
            let paths = numbers.map(|number| format!("/{number}-{}", number % 2 * n));
            let paths = Vec::from_iter(paths);
            let rows =
                paths.iter().zip(1..).map(|(path, cpu)| (&**path, cpu, cpu % 2 == 0 || n == 3));
            absorb(&mut shown, n, &Vec::from_iter(rows));
            if is_scraped {
                stored.extend(cpu_ns(&mut shown, SCRAPER, 10 * n + 13));
            }
        }
        stored.extend(cpu_ns(&mut shown, SCRAPER, 55));
        assert_eq!(shown.scrape(None, 56 * SECOND).len(), MOST_ENDED + 1);
        assert_eq!(stored.values().sum::<u64>(), 4 * (1..=3000).sum::<u64>());
    }
}
