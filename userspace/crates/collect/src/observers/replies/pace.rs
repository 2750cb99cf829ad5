//! Decides how often sockets are sampled, from what a pass has been costing.

use std::time::Duration;

/// Passes take one part in this many of a CPU, on a host with up to [`USUAL_OPEN_FILES`].
const USUAL_PART: u32 = 1400;
const USUAL_OPEN_FILES: u32 = 2000;
/// A larger host may spend more in proportion, so that passes come this often.
const GOOD_PERIOD: Duration = Duration::from_secs(1);
/// Any host spends more rather than let them come further apart than this.
const LONG_PERIOD: Duration = Duration::from_secs(5);
/// None spends over one part in this many. Where a person waits for the answer, each spends that much.
const LARGEST_PART: u32 = 125;

/// About what it takes to wake up for a pass, which the time of the pass itself leaves out.
const WAKING: Duration = Duration::from_micros(50);

/// The shortest mean periods: while nothing waits, while something does, and for a live answer.
const CALM_PERIOD: Duration = Duration::from_millis(500);
const BUSY_PERIOD: Duration = Duration::from_millis(125);
const CONTINUOUS_PERIOD: Duration = Duration::from_millis(50);

/// The cost is a moving average over about this many passes.
const PASSES_AVERAGED: u32 = 8;
/// A pass that costs this many times the average shows that the host has changed.
const JUMP: u32 = 4;
/// Something is taken to wait until this many passes in a row have found nothing that does.
const PASSES_TO_CALM: u32 = 40;
/// One pass can be slow by chance, as when the hypervisor takes the CPU. This many in a row are not.
const PASSES_TO_SLOW: u32 = 2;

pub struct SocketPace {
    is_continuous: bool,
    /// As of the last pass.
    pub open_files: u32,
    cost: Option<Duration>,
    /// The mean time until the next pass.
    period: Duration,
    passes_until_calm: u32,
    slow_passes: u32,
}

impl SocketPace {
    pub fn new(is_continuous: bool) -> Self {
        Self {
            is_continuous,
            open_files: 0,
            cost: None,
            period: CALM_PERIOD,
            passes_until_calm: 0,
            slow_passes: 0,
        }
    }

    /// A sample stands for the pause after it, so that pause must not depend on what the sample found.
    /// A pass therefore sets the pause after the next, unless its cost has jumped.
    pub fn pay(&mut self, took: Duration, has_waits: bool) {
        let took = took + WAKING;
        let is_over_any_budget = LARGEST_PART * took > GOOD_PERIOD;
        let cost = match self.cost {
            Some(cost) if took < JUMP * cost && cost < JUMP * took => cost,
            Some(cost) if took > cost && !is_over_any_budget => cost,
            _ => took,
        };
        self.period = self.period_for(cost);
        // A small host is that slow only by chance, as when the hypervisor takes the CPU.
        let is_slow = LARGEST_PART * took > LONG_PERIOD && self.open_files > USUAL_OPEN_FILES;
        self.slow_passes = if is_slow { self.slow_passes + 1 } else { 0 };
        self.cost = Some(((PASSES_AVERAGED - 1) * cost + took) / PASSES_AVERAGED);
        self.passes_until_calm =
            if has_waits { PASSES_TO_CALM } else { self.passes_until_calm.saturating_sub(1) };
    }

    /// It is random, so that passes cannot fall into step with a periodic workload.
    pub fn next_pause(&self) -> Duration {
        self.period.mul_f64(0.75 + fastrand::f64() / 2.0)
    }

    pub fn is_slowed(&self) -> bool {
        self.slow_passes >= PASSES_TO_SLOW
    }

    fn period_for(&self, cost: Duration) -> Duration {
        let shortest = LARGEST_PART * cost;
        if self.is_continuous {
            return shortest.max(CONTINUOUS_PERIOD);
        }
        let wanted = if self.passes_until_calm == 0 { CALM_PERIOD } else { BUSY_PERIOD };
        let usual = (USUAL_PART * cost).max(wanted);
        let for_its_size = (usual * USUAL_OPEN_FILES / self.open_files.max(1)).max(GOOD_PERIOD);
        usual.min(for_its_size).min(LONG_PERIOD).max(shortest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The mean period, and the share of a CPU, after many passes that take `took_us` and find waits.
    fn settled(open_files: u32, took_us: u64) -> (Duration, f64, bool) {
        let took = Duration::from_micros(took_us);
        let mut pace = SocketPace { open_files, ..SocketPace::new(false) };
        for _ in 0..100 {
            pace.pay(took, true);
        }
        (pace.period, took.div_duration_f64(pace.period), pace.is_slowed())
    }

    #[test]
    fn passes_take_a_thousandth_of_a_cpu_and_on_a_large_host_a_hundredth() {
        assert_eq!(settled(100, 30).0, BUSY_PERIOD);
        assert!(matches!(settled(1100, 1000), (_, ..0.001, false)));
        assert!(matches!(settled(1100, 4000), (_, ..0.001, false)));
        assert!(matches!(settled(20_000, 6000), (GOOD_PERIOD, ..0.01, false)));
        assert!(matches!(settled(200_000, 100_000), (_, ..0.01, true)));
    }

    #[test]
    fn the_pause_after_a_pass_does_not_depend_on_what_it_found() {
        let period_after = |took_us, has_waits| {
            let mut pace = SocketPace::new(false);
            pace.pay(Duration::from_micros(200), false);
            pace.pay(Duration::from_micros(took_us), has_waits);
            pace.period
        };
        assert_eq!(period_after(200, false), period_after(600, true));
    }

    #[test]
    fn a_flood_of_sockets_slows_the_passes_at_once_and_its_end_speeds_them_up() {
        let mut pace = SocketPace::new(false);
        let periods = [200, 100_000, 200].map(|took_us| {
            pace.pay(Duration::from_micros(took_us), false);
            pace.period
        });
        assert_eq!(
            periods,
            [CALM_PERIOD, LARGEST_PART * (Duration::from_millis(100) + WAKING), CALM_PERIOD]
        );
    }
}
