//! Checks the estimate of a slowdown. A pointer chase runs beside a stream of writes, and our
//! estimate is compared with the slowdown that the chase measures for itself.

use std::time::Duration;

use anyhow::Context;
use cgmeter_collect::probe::host;
use cgmeter_collect::sources::topology::cache_domains;
use cgmeter_collect::{Collector, LookPolicy, Running, Schedule, Settings};
use cgmeter_model::IntervalTotal;

use super::cgroups::OwnCgroups;
use super::checks::{Agreement, Outcome};
use super::worker::{Job, Work};
use super::{Trial, large_set_bytes};
use crate::view::figures::percent;

/// The length of the trial. The collector starts sampling after a second, and samples for two.
const LENGTH_NS: u64 = 3_400_000_000;

/// The chase's working set overflows a core's own caches, and fits in the one that they share.
const CHASED_BYTES: usize = 4 << 20;

/// A smaller slowdown can be lost in the noise of so short a trial.
const SURE_SLOWDOWN: f64 = 0.15;

/// The chase takes the stream to be running whenever its schedule says so, while the estimate uses
/// when it really ran. So they may differ by this share of the slowdown, or by [`MIN_TOLERANCE`].
const TOLERANCE: f64 = 0.3;
const MIN_TOLERANCE: f64 = 0.05;

/// Runs the trial with the chase on `cpu`. `settings` say which event counts as progress.
pub async fn compare(mut settings: Settings, cgroups: &OwnCgroups, cpu: u32) -> Trial<Agreement> {
    let other = cpu_sharing_cache(cpu, &settings)?;
    let (Some(other), Some(bytes)) = (other, large_set_bytes(cpu)) else {
        return Ok(Err(
            "it takes two CPUs that share a cache, and memory to overflow that".to_owned()
        ));
    };
    let job = |cpu, work| Job { cpu, cycles_config: 0, work };
    let mut chase = cgroups
        .prepare("chase", job(cpu, Work::Chase { bytes: CHASED_BYTES, ns: LENGTH_NS }))
        .await?;
    let mut stream =
        cgroups.prepare("stream", job(other, Work::Stream { bytes, ns: LENGTH_NS })).await?;
    if settings.looks != LookPolicy::Never {
        settings.looks = LookPolicy::Always;
    }
    let schedule = Schedule {
        interval: Some(Duration::from_millis(500)),
        duration: Some(Duration::from_nanos(LENGTH_NS)),
    };
    let mut running = Running::spawn(Collector::start(settings)?, schedule)?;
    let mut total = IntervalTotal::default();
    chase.start().await?;
    stream.start().await?;
    while let Some(interval) = running.intervals.recv().await {
        total.add(interval);
    }
    running.join()?;
    let (chase_count, _) = chase.finish().await?;
    let total = total.finish().context("nothing was measured")?;
    let row = total.rows.iter().find(|row| row.workload.id() == chase.path);
    let Some(found) = row
        .and_then(|row| row.details.interference.as_ref())
        .filter(|found| found.examined_ns != 0)
    else {
        return Ok(Err(total
            .health
            .no_progress
            .unwrap_or("there were too few samples".to_owned())));
    };
    let estimated = found.slowdowns.iter().find(|slowdown| slowdown.workload.id() == stream.path);
    let Some(own) = chase_count.slowdown else {
        return Ok(Err("the chase ran too little to time itself".to_owned()));
    };
    Ok(judge(estimated.map(|slowdown| slowdown.estimate.share), own))
}

/// Another usable CPU that shares a cache with `cpu`, on a different core if there is one.
fn cpu_sharing_cache(cpu: u32, settings: &Settings) -> anyhow::Result<Option<u32>> {
    let domains = cache_domains(&settings.sysfs_root, &host::online_cpus()?);
    Ok(domains.iter().find_map(|domain| {
        let own_core = domain.cores[domain.cpus.binary_search(&cpu).ok()?];
        let usable =
            domain.cpus.iter().zip(&domain.cores).filter(|(other, _)| {
                **other != cpu && super::may_use(**other, &settings.quiet.named)
            });
        usable.min_by_key(|(_, core)| **core == own_core).map(|(other, _)| *other)
    }))
}

/// The samples cover only part of the chase's run, so the estimate may lie anywhere between the
/// least and the greatest slowdown that the chase saw.
fn judge(estimated: Option<f64>, [least, most]: [f64; 2]) -> Outcome {
    let lost = format!("{} to {}", percent(least), percent(most));
    if estimated.is_none() && least < SURE_SLOWDOWN {
        return Err(format!(
            "this machine has none that is large and steady: the chase lost {lost} beside a stream, and we blamed nobody"
        ));
    }
    let tolerance = |own: f64| (TOLERANCE * own).max(MIN_TOLERANCE);
    Ok(Agreement {
        measured: estimated.unwrap_or(0.0),
        allowed: [(least - tolerance(least)).max(0.0), most + tolerance(most)],
        coverage: None,
        against: format!("what a pointer chase lost beside a stream, by its own clock: {lost}"),
    })
}

#[cfg(test)]
mod tests {
    use super::super::checks::{Check, Status};
    use super::*;

    #[test]
    fn a_slowdown_that_is_missed_made_up_or_far_off_is_wrong() {
        let status = |(estimated, own)| Check::of("", "", judge(estimated, [own; 2])).status;
        assert_eq!(
            [(None, 0.3), (Some(0.1), 0.0), (Some(0.15), 0.3)].map(status),
            [Status::Wrong; 3]
        );
        assert_eq!([(Some(0.27), 0.3), (None, 0.01)].map(status), [Status::Ok, Status::NotChecked]);
    }

    #[test]
    fn a_slowdown_that_comes_and_goes_allows_only_what_the_chase_saw() {
        let status = |estimated| Check::of("", "", judge(estimated, [0.02, 0.3])).status;
        assert_eq!(
            [None, Some(0.28), Some(0.45)].map(status),
            [Status::NotChecked, Status::Ok, Status::Wrong]
        );
    }
}
