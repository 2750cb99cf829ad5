//! The cases. To add one, write a function like its neighbours, and list it in [`all`].
//!
//! Their loads are sized for two CPUs. On a larger host some faults may not hurt, and are then void.

mod cpu;
mod healthy;
mod machine;
mod quiet;
mod quotas;
mod replies;
mod states;
mod waits;

use std::any::type_name;
use std::fmt;

use anyhow::{Context, Result};

use super::expected::Expected;
use super::meter::Meter;
use super::questions::Asker;
use super::stage::Stage;

pub struct Case {
    /// That of its function.
    pub name: &'static str,
    pub expected: Expected,
    /// Starts its programs.
    pub stage: fn(&mut Stage) -> Result<Plan>,
    /// Cases of one group use little CPU and cannot disturb each other, so they share a run.
    pub group: Option<&'static str>,
    pub needs_a_guest: bool,
    /// Whether a calm interval comes first.
    pub needs_a_past: bool,
    /// Whether the fault could as well be meant, so that only the past tells. The live question by
    /// name then gets that past, which it otherwise does without.
    pub is_told_by_its_past: bool,
    /// Whether the rules of `why` were written or tuned with this case in sight.
    pub is_fitted: bool,
}

type Change = Box<dyn FnOnce(&mut Stage) -> Result<()>>;

/// What a run does with a case's programs.
pub struct Plan {
    pub load: Meter,
    pub hurts_the_load: bool,
    /// A load that must be served well throughout, with this p99 in seconds.
    pub promise: Option<(Meter, f64)>,
    /// A load on the server that the subject waits for, which no advice may slow down.
    pub awaited: Option<Meter>,
    pub asker: Option<Asker>,
    change: Option<Change>,
}

/// The error of a case that needs what this kernel lacks.
#[derive(Debug)]
pub struct Unavailable(pub &'static str);

pub fn all() -> Vec<Case> {
    vec![
        listed(healthy::healthy_chain),
        listed(healthy::idle_batch_beside_a_server),
        listed(healthy::busy_postgres),
        listed(healthy::idle_receiver),
        listed(healthy::log_reader),
        listed(healthy::pigz_alone),
        listed(healthy::parallel_make),
        listed(states::frozen_by_v2),
        listed(states::frozen_by_v1),
        listed(states::stopped),
        listed(states::out_of_pids),
        listed(states::zombies_fill_the_limit),
        listed(states::crash_loop),
        listed(states::killed_at_its_limit),
        listed(states::killed_on_a_shared_cpu),
        listed(cpu::neighbour_on_full_cpus),
        listed(cpu::batch_arrives),
        listed(cpu::brief_jobs),
        listed(cpu::least_weight),
        listed(cpu::pinned_together),
        listed(cpu::narrowed_cpuset),
        listed(cpu::crowded_login_shell),
        listed(cpu::hogs_named_cgmeter),
        listed(quotas::throttled_pod_among_others),
        listed(quotas::own_quota),
        listed(quotas::shared_quota),
        listed(quotas::client_of_a_throttled_server),
        listed(quotas::server_of_a_throttled_client),
        listed(waits::held_file_lock),
        listed(waits::stopped_fuse),
        listed(replies::full_heap),
        listed(replies::costly_deploy),
        listed(replies::hogs_within_a_service),
        listed(replies::keys_on_a_shared_redis),
        listed(replies::wide_mutex),
        listed(replies::mutex_beside_a_throttled_store),
        listed(replies::table_lock),
        listed(replies::leaked_connections),
        listed(replies::pool_before_a_throttled_redis),
        listed(replies::slow_service_elsewhere),
        listed(replies::throttled_dns),
        listed(replies::slow_log_reader),
        listed(replies::stopped_behind_a_unix_socket),
        listed(replies::frozen_behind_a_service_address),
        listed(replies::full_uplink),
        listed(quiet::blocking_pops),
        listed(quiet::long_fetches),
        listed(quiet::idle_connections),
        listed(quiet::one_way_streams),
        listed(quiet::slow_by_nature),
        listed(machine::alone_on_a_slow_disk),
        listed(machine::disk_hog),
        listed(machine::io_limit),
        listed(machine::thrashing),
        listed(machine::writer_behind_dm_crypt),
        listed(machine::io_latency),
        listed(machine::io_cost),
        listed(machine::killed_by_the_host),
    ]
}

pub fn named<'a>(cases: &'a [Case], name: &str) -> Result<&'a Case> {
    let found = cases.iter().find(|case| case.name == name);
    found.with_context(|| format!("there is no case `{name}`"))
}

/// Sorts cases into runs.
pub fn into_runs<'a>(cases: &[&'a Case]) -> Vec<Vec<&'a Case>> {
    let mut runs: Vec<Vec<&Case>> = Vec::new();
    for &case in cases {
        match runs.iter_mut().find(|run| case.group.is_some() && run[0].group == case.group) {
            Some(run) => run.push(case),
            None => runs.push(vec![case]),
        }
    }
    runs
}

fn listed<F: Fn() -> Case>(function: F) -> Case {
    Case { name: type_name::<F>().rsplit("::").next().unwrap_or_default(), ..function() }
}

impl Case {
    fn new(expected: Expected, stage: fn(&mut Stage) -> Result<Plan>) -> Self {
        Self {
            name: "",
            expected,
            stage,
            group: None,
            needs_a_guest: false,
            needs_a_past: true,
            is_told_by_its_past: false,
            is_fitted: false,
        }
    }

    fn told_by_its_past(self) -> Self {
        Self { is_told_by_its_past: true, ..self }
    }

    fn fitted(self) -> Self {
        Self { is_fitted: true, ..self }
    }

    fn in_group(self, group: &'static str) -> Self {
        Self { group: Some(group), ..self }
    }

    fn in_a_guest(self) -> Self {
        Self { needs_a_guest: true, ..self }
    }

    fn with_no_past(self) -> Self {
        Self { needs_a_past: false, ..self }
    }
}

impl Plan {
    /// After the calm interval, `fault` is planted, and must hurt the load.
    fn fault(load: Meter, fault: impl FnOnce(&mut Stage) -> Result<()> + 'static) -> Self {
        Self { hurts_the_load: true, promise: None, ..Self::served_within(load, 0.0).then(fault) }
    }

    fn served_within(load: Meter, p99_s: f64) -> Self {
        let promise = Some((load.clone(), p99_s));
        Self { load, hurts_the_load: false, promise, awaited: None, asker: None, change: None }
    }

    /// What happens after the calm interval.
    fn then(self, change: impl FnOnce(&mut Stage) -> Result<()> + 'static) -> Self {
        Self { change: Some(Box::new(change)), ..self }
    }

    fn awaiting(self, server: Meter) -> Self {
        Self { awaited: Some(server), ..self }
    }

    pub fn plant(&mut self, stage: &mut Stage) -> Result<()> {
        self.change.take().map_or(Ok(()), |change| change(stage))
    }
}

impl fmt::Display for Unavailable {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "the kernel has no {}", self.0)
    }
}

impl std::error::Error for Unavailable {}
