//! What is harm, who is the victim and what is advised, on a made-up host with two CPUs.

use std::time::Duration;

use cgmeter_model::Field::{self, *};
use cgmeter_model::{
    Confinement, CpuGroup, Culprit, Deaths, DiskLoad, Ending, Limit, LimitUnit, Loss, Pause,
    PausedBy, RelationKind, Resource, ResourceId, Setup, Span,
};
use cgmeter_testing::history::{SECOND, interval, period};
use cgmeter_testing::incidents::{calling, related};
use cgmeter_testing::sample::{self, cgroup, container};

use super::*;

const MS: u64 = 1_000_000;

/// One workload in a window of ten seconds. Times are in CPUs, or in threads.
#[derive(Clone)]
struct Load(Row);

fn ns(share: f64) -> u64 {
    (share * 10e9) as u64
}

/// It sleeps after every millisecond.
fn service(name: &str, cpus: f64) -> Load {
    let path = format!("/{name}");
    let row = sample::row(cgroup(&path), &[(CpuNs, ns(cpus)), (VoluntarySwitches, ns(cpus) / MS)]);
    let group = CpuGroup { cgroup: path.as_str().into(), weight: 100, is_idle: false };
    Load(row).set_up(|setup| setup.cpu_groups = Some(vec![group]))
}

fn batch(name: &str, cpus: f64) -> Load {
    service(name, cpus).with(VoluntarySwitches, 1)
}

impl Load {
    fn with(mut self, field: Field, value: u64) -> Self {
        self.0.usage.set(field, value);
        self
    }

    fn set_up(mut self, change: impl FnOnce(&mut Setup)) -> Self {
        change(Arc::make_mut(self.0.details.setup.get_or_insert_default()));
        self
    }

    fn group(self, change: impl FnOnce(&mut CpuGroup)) -> Self {
        self.set_up(|setup| change(&mut setup.cpu_groups.as_mut().unwrap()[0]))
    }

    fn on_cpu_0(self) -> Self {
        let cpuset = self.0.workload.path().cloned();
        self.set_up(|setup| setup.confinement = Some(Confinement { cpus: vec![0], cpuset }))
    }

    /// It waits behind `rival`, or with its own name behind itself, for `each_ms` at a time.
    fn behind(mut self, rival: &str, threads: f64, each_ms: u64) -> Self {
        let Row { usage, culprits, workload, .. } = &mut self.0;
        let bounds_ns = sample::interval().schema.buckets.bounds_ns().to_vec();
        usage.waits.resize(bounds_ns.len(), 0);
        usage.waits[bounds_ns.partition_point(|ns| *ns < each_ms * MS)] +=
            ns(threads) / MS / each_ms;
        usage.increase(WaitNs, ns(threads));
        usage.increase(FinishedWaitNs, ns(threads));
        if workload.name == rival {
            usage.increase(BlameSelfNs, ns(threads));
        } else {
            culprits.push(Culprit { workload: cgroup(&format!("/{rival}")), wait_ns: ns(threads) });
        }
        self
    }

    fn throttled(self, threads: f64) -> Self {
        let wait_ns = self.0.usage.wait_ns() + ns(threads);
        self.with(WaitNs, wait_ns).with(BlameThrottledNs, ns(threads))
    }

    fn on_its_disk(self, threads: f64, each_us: u64) -> Self {
        let mut load = self.with(DiskStallNs, ns(threads)).with(DiskSelfNs, ns(threads));
        let count = ns(threads) / 1000 / each_us;
        let on = ResourceId::new(ResourceId::DISK, "vda");
        load.0.details.losses.push(Loss { on, ns: ns(threads), count, ..Loss::default() });
        load
    }
}

/// The idle time is what the loads leave. Those that are confined are all on CPU 0.
fn window(at: u64, loads: &[Load]) -> Interval {
    let mut interval = interval(at, loads.iter().map(|load| load.0.clone()).collect());
    let mut idle_ns = [ns(1.0); 2];
    for Load(row) in loads {
        let cpus = if cpu_load::confinement_of(row).is_some() { 1 } else { 2 };
        for idle_ns in &mut idle_ns[..cpus] {
            *idle_ns = idle_ns.saturating_sub(row.usage.cpu_ns() / cpus as u64);
        }
    }
    interval.health.idle_ns_by_cpu = (0..).zip(idle_ns).collect();
    interval
}

/// The whole host now, after a minute of `past` unless that is empty.
fn judge(past: &[Load], now: &[Load]) -> Vec<Diagnosis> {
    let mut usual = Usual::default();
    for at in (0..6).filter(|_| !past.is_empty()) {
        usual.learn(&window(at, past));
    }
    let mut diagnoser = Diagnoser::new(None);
    diagnoser.add_interval(window(6, now));
    diagnoser.conclude(&usual).unwrap().diagnoses
}

/// Each victim is expected as "NAME VERDICT CULPRIT".
#[track_caller]
fn check(past: &[Load], now: &[Load], expected: &[&str]) {
    let words = |diagnosis: &Diagnosis| {
        let cause = &diagnosis.causes[0];
        let culprit = cause.culprit.as_ref().map_or("-", |culprit| &culprit.name);
        format!("{} {} {culprit}", diagnosis.subject.title, cause.verdict.name())
    };
    assert_eq!(Vec::from_iter(judge(past, now).iter().map(words)), expected);
}

fn steps(past: &[Load], now: &[Load]) -> Vec<Step> {
    judge(past, now)[0].advice[0].iter().map(|advice| advice.step.clone()).collect()
}

#[test]
fn waits_of_a_time_slice_are_harm_only_on_full_cpus() {
    let api = |each_ms| service("api", 0.2).behind("etl", 0.3, each_ms);
    check(&[], &[api(3), batch("etl", 1.0)], &[]);
    check(&[], &[api(3), batch("etl", 1.7)], &["api neighbour etl"]);
    check(&[], &[api(30), batch("etl", 1.0)], &["api neighbour etl"]);
}

#[test]
fn a_job_that_yields_is_no_victim_and_fills_no_cpu() {
    let idle = batch("etl", 0.6).group(|group| group.is_idle = true).behind("api", 1.4, 20);
    check(&[], &[service("api", 0.9).behind("db", 0.4, 2), service("db", 0.5), idle], &[]);
}

#[test]
fn threads_that_fill_the_cpus_are_trouble_only_if_far_too_many_or_confined() {
    check(&[], &[batch("make", 2.0).behind("make", 6.0, 9)], &[]);
    check(&[], &[batch("app", 2.0).behind("app", 30.0, 45)], &["app own_threads -"]);
    check(&[], &[service("app", 1.0).on_cpu_0().behind("app", 1.0, 3)], &["app own_threads -"]);
    check(&[], &[batch("pigz", 1.0).on_cpu_0().behind("pigz", 1.0, 3)], &[]);
}

#[test]
fn the_hog_is_the_culprit_though_it_waits_most() {
    let api = |cpus| service("api", cpus).behind("etl", 0.8, 3);
    check(&[], &[api(0.5), batch("etl", 1.5).behind("api", 2.0, 9)], &["api neighbour etl"]);
    // Between equals, it is the one that has changed.
    let equals = [api(1.0), service("etl", 1.0).behind("api", 0.9, 3)];
    check(&[], &equals, &["etl neighbour api", "api neighbour etl"]);
    check(&[service("api", 1.0)], &equals, &["api neighbour etl"]);
    check(&[service("etl", 1.0), service("api", 0.1)], &equals, &["etl neighbour api"]);
}

#[test]
fn a_service_whose_load_has_grown_is_not_the_culprit_of_a_steady_job() {
    let now = [service("api", 0.8).behind("etl", 0.8, 3), batch("etl", 1.2).behind("api", 0.8, 9)];
    check(&[service("api", 0.2), batch("etl", 1.8)], &now, &["api neighbour etl"]);
}

#[test]
fn growth_is_since_the_last_calm_and_not_since_the_night() {
    let mut usual = Usual::default();
    for at in 0..600 {
        usual.learn(&window(
            at,
            &[service("api", 0.1), service("web", if at < 500 { 0.1 } else { 1.0 })],
        ));
    }
    let api = service("api", 0.2).behind("web", 0.5, 3).behind("etl", 0.4, 3);
    let mut diagnoser = Diagnoser::new(Some("api"));
    diagnoser.add_interval(window(600, &[api, service("web", 1.0), batch("etl", 0.8)]));
    let cause = diagnoser.conclude(&usual).unwrap().diagnoses.remove(0).causes.remove(0);
    assert_eq!(cause.culprit.unwrap().name, "etl");
}

#[test]
fn a_problem_of_a_workload_that_was_just_deployed_is_not_standing() {
    let is_standing = |deployed_at, now| {
        let mut usual = Usual::default();
        let loads = [service("db", 0.1), service("api", 0.1).throttled(0.5)];
        for at in 0..now {
            usual.learn(&window(at, &loads[..if at < deployed_at { 1 } else { 2 }]));
        }
        let mut diagnoser = Diagnoser::new(None);
        diagnoser.add_interval(window(now, &loads));
        diagnoser.conclude(&usual).unwrap().incidents[0].is_standing
    };
    assert_eq!(
        [is_standing(100, 106), is_standing(0, 6), is_standing(100, 300)],
        [false, true, true]
    );
}

#[test]
fn an_idle_policy_frees_no_cpu_from_inside_an_ordinary_group() {
    let mut hog = batch("etl", 1.7);
    hog.0.details.tasks_mut().idle_policy_ns = ns(1.7);
    let api = service("api", 0.2).behind("etl", 0.3, 3);
    check(&[], &[api.clone(), hog.clone()], &["api neighbour etl"]);
    check(&[], &[api, hog.set_up(|setup| setup.cpu_groups = Some(Vec::new()))], &[]);
}

#[test]
fn a_quota_is_raised_only_into_cpus_that_are_free() {
    let mut capped = batch("etl", 0.2).throttled(3.8);
    let limit = Limit {
        cgroup: "/etl".into(),
        file: "cpu.max".into(),
        amount: 0.2,
        unit: LimitUnit::Cpus,
        period_us: None,
    };
    capped.0.details.findings_mut().cpu_limit = Some(limit.clone());
    let beside = |cpus| steps(&[], &[capped.clone(), service("api", cpus)]);
    assert_eq!(beside(0.75), [Step::RaiseLimit { limit, to: 1.0, device: None }]);
    assert_eq!(beside(1.6), [Step::Inspect]);
}

#[test]
fn a_weight_that_has_dropped_is_put_back() {
    let past = [service("api", 0.4).group(|group| group.weight = 300), batch("etl", 1.6)];
    let now = [
        service("api", 0.02).group(|group| group.weight = 1).behind("etl", 0.9, 200),
        batch("etl", 1.98),
    ];
    assert_eq!(judge(&past, &now)[0].crowding.former_weight, Some(300));
    let raise = |to| Step::RaiseWeight { cgroup: "/api".into(), from: Some(1), to };
    assert_eq!((steps(&past, &now), steps(&[], &now)), (vec![raise(300)], vec![raise(100)]));
}

#[test]
fn services_that_are_pinned_together_are_one_incident_and_get_the_idle_cpu() {
    let now = [("a", "b"), ("b", "a")]
        .map(|(own, rival)| service(own, 0.47).on_cpu_0().behind(rival, 0.4, 3));
    assert_eq!(steps(&[], &now), [Step::UseCpus { cpus: vec![0, 1], cpuset: Some("/a".into()) }]);
    let incidents = search(None, [window(0, &now)]).incidents;
    assert_eq!(Vec::from_iter(incidents.iter().map(|incident| incident.victims.len())), [2]);
}

#[test]
fn a_job_is_held_back_by_its_pinning_only_if_that_is_new() {
    let free = batch("render", 1.4).set_up(|setup| setup.nice = Some(0));
    let pinned = free.clone().with(CpuNs, ns(1.0)).on_cpu_0().behind("render", 1.0, 2);
    let now = [pinned];
    check(&now, &now, &[]);
    check(&[free], &now, &["render own_threads -"]);
}

#[test]
fn a_pipe_to_a_neighbour_does_not_excuse_it_from_holding_back_a_job() {
    let job = batch("job", 0.5).behind("etl", 0.5, 9);
    let piping = Load(related(job.0, RelationKind::Call, "/etl", 0));
    check(&[], &[piping, batch("etl", 1.45)], &["job neighbour etl"]);
}

#[test]
fn brief_runs_do_not_make_the_root_cgroup_a_service() {
    let beside = |rival: &str| [batch("job", 1.1).behind(rival, 0.8, 9), service(rival, 0.85)];
    check(&[], &beside("api"), &[]);
    assert_eq!(judge(&[], &beside(""))[0].subject.title, "job");
}

#[test]
fn a_tool_in_an_idle_session_may_wait_and_sleep_a_little() {
    let past = [service("session", 0.005), batch("etl", 1.9)];
    let waiting = |threads| [service("session", 0.08).behind("etl", threads, 3), batch("etl", 1.9)];
    check(&past, &waiting(0.07), &[]);
    check(&past[1..], &waiting(0.07), &[]);
    check(&past, &waiting(0.8), &["session neighbour etl"]);
    let asleep = |threads| [service("session", 0.08).with(KernelStallNs, ns(threads))];
    check(&[], &asleep(0.27), &[]);
    check(&[], &asleep(0.9), &["session blocked -"]);
}

#[test]
fn nobody_is_restrained_who_is_called_is_throttled_or_comes_first() {
    let api = service("api", 0.2).behind("etl", 0.6, 20);
    let is_restrained = |api: &Load, etl: Load| {
        let diagnoses = judge(&[], &[api.clone(), etl]);
        let api = diagnoses.iter().find(|diagnosis| diagnosis.subject.title == "api").unwrap();
        api.advice.iter().flatten().any(|advice| advice.step.action() == "restrain")
    };
    assert!(is_restrained(&api, batch("etl", 1.7)));
    assert!(!is_restrained(
        &Load(related(api.0.clone(), RelationKind::Wakeup, "/etl", 1)),
        batch("etl", 1.7)
    ));
    assert!(!is_restrained(&api, batch("etl", 1.7).throttled(0.3)));
    assert!(!is_restrained(&api, batch("etl", 1.7).group(|group| group.weight = 400)));
    assert!(!is_restrained(&api, service("etl", 1.7)));
}

#[test]
fn a_sibling_need_not_use_up_the_quota_in_every_interval() {
    let app = |sibling_ms| {
        let app = service("app", 0.1).throttled(0.6);
        [Load(related(app.0, RelationKind::Quota, "/sidecar", sibling_ms))]
    };
    // It has used 70% of the quota in two thirds of the intervals, and then in a fifth.
    check(&[], &app(2800), &["app quota sidecar"]);
    check(&[], &app(840), &["app quota -"]);
}

#[test]
fn io_at_the_disks_usual_speed_is_work() {
    let db = |threads, each_us| [service("db", 0.1).on_its_disk(threads, each_us)];
    check(&[], &db(0.3, 100), &[]);
    check(&[], &db(0.3, 5000), &["db disk -"]);
    check(&db(0.3, 5000), &db(0.3, 5000), &[]);
    check(&db(0.1, 100), &db(0.9, 900), &["db disk -"]);
    assert!(judge(&db(0.9, 5000), &db(0.9, 5000))[0].causes[0].is_standing);
    assert!(!judge(&db(0.9, 5000), &db(0.9, 50_000))[0].causes[0].is_standing);
}

#[test]
fn a_neighbour_on_the_disk_is_blamed_only_if_requests_are_slow() {
    let db = |each_us| {
        let db = service("db", 0.1).on_its_disk(0.5, each_us).with(DiskSelfNs, 0);
        let mut db = related(db.0, RelationKind::Stall(Resource::Disk), "/backup", 5000);
        db.details.findings_mut().disk = cgmeter_testing::incidents::interval().rows[0]
            .details
            .findings
            .clone()
            .unwrap()
            .disk
            .map(|disk| DiskLoad { request_ns: Some(1000 * each_us), ..disk });
        [Load(db)]
    };
    check(&[], &db(200), &[]);
    check(&[], &db(20_000), &["db disk backup"]);
    check(&[service("db", 0.1).on_its_disk(0.1, 50)], &db(400), &["db disk backup"]);
}

#[test]
fn a_crash_is_told_from_a_scripts_failures_and_from_a_shutdown() {
    let dies = |ending, are_children, occasions, life_ms: u64| {
        let mut api = service("api", 0.1);
        let (lived_ns, cpu_ns) = (5 * life_ms * MS, ns(0.09));
        let deaths = Deaths { ending, are_children, count: 5, occasions, lived_ns, cpu_ns };
        api.0.details.tasks_mut().deaths.push(deaths);
        !judge(&[], &[api]).is_empty()
    };
    assert!(dies(Ending::Signal(6), true, 1, 5));
    assert!(dies(Ending::Status(1), true, 5, 2000));
    assert!(!dies(Ending::Status(1), true, 5, 5) && !dies(Ending::Status(1), false, 5, 5));
    assert!(
        !dies(Ending::Signal(9), false, 1, 60_000) && !dies(Ending::Signal(15), false, 5, 2000)
    );
}

#[test]
fn a_pause_counts_if_it_stops_the_threads_that_do_the_work() {
    let paused = |by, cpu_share| {
        let mut api = service("api", 0.0);
        api.0.details.tasks_mut().pause =
            Some(Pause { by, frozen_cgroup: None, ns: ns(1.0), threads: 1, cpu_share });
        [api]
    };
    check(&[], &paused(PausedBy::Sigstop, 0.9), &["api frozen -"]);
    check(&[], &paused(PausedBy::Sigstop, 0.1), &[]);
    check(&[], &paused(PausedBy::JobControl, 0.9), &[]);
}

#[test]
fn those_that_are_frozen_together_are_one_incident_and_are_thawed_together() {
    let (by, frozen_cgroup) = (PausedBy::FreezerV2, Some("/slice".into()));
    let frozen = ["slice/api", "slice/db"].map(|name| {
        let mut load = service(name, 0.0);
        let frozen_cgroup = frozen_cgroup.clone();
        load.0.details.tasks_mut().pause =
            Some(Pause { by, frozen_cgroup, ns: ns(1.0), threads: 1, cpu_share: 1.0 });
        load
    });
    assert_eq!(steps(&[], &frozen), [Step::Resume { by, frozen_cgroup }]);
    let incidents = search(None, [window(0, &frozen)]).incidents;
    assert_eq!(Vec::from_iter(incidents.iter().map(|incident| incident.victims.len())), [2]);
}

#[test]
fn a_pinned_workload_is_not_moved_to_or_from_an_isolated_cpu() {
    let is_moved = |isolated_cpus: &[u32]| {
        let api = service("api", 0.3).on_cpu_0().behind("etl", 0.5, 20);
        let mut window = window(0, &[api, batch("etl", 0.7).on_cpu_0()]);
        window.health.isolated_cpus = isolated_cpus.to_vec();
        let answer = search(Some("api"), [window]);
        matches!(answer.diagnoses[0].advice[0][0].step, Step::UseCpus { .. })
    };
    assert_eq!([&[][..], &[0], &[1]].map(is_moved), [true, false, false]);
}

#[test]
fn one_job_is_one_incident_whether_or_not_its_victims_are_pinned() {
    let loads = [
        service("api", 0.1).on_cpu_0().behind("etl", 0.5, 20),
        service("web", 0.1).behind("etl", 0.2, 20),
        batch("etl", 0.85).on_cpu_0(),
    ];
    let incidents = search(None, [window(0, &loads)]).incidents;
    assert_eq!(Vec::from_iter(incidents.iter().map(|incident| incident.victims.len())), [2]);
}

#[test]
fn brief_jobs_are_one_culprit_even_past_those_that_a_row_names() {
    let job = |number: u64| {
        let mut job = batch(&format!("run-{number}.scope"), 0.017).behind("api", 0.05, 9);
        job.0.ended = number != 0;
        job.set_up(|setup| setup.born_mono_ns = Some(62 * SECOND))
    };
    let api = (0..16).fold(service("api", 0.3), |api, number| {
        api.behind(&format!("run-{number}.scope"), 0.01, 20)
    });
    let api = api.with(BlameOthersNs, ns(0.84)).with(WaitNs, ns(1.0)).with(FinishedWaitNs, ns(1.0));
    let now = Vec::from_iter((0..100).map(job).chain([api]));
    check(&[], &now, &["api neighbour brief jobs in root"]);
    let culprits = &judge(&[], &now)[0].evidence.total.culprits;
    assert!(culprits.len() == 1 && culprits[0].wait_ns > ns(0.99));
}

fn search(query: Option<&str>, windows: impl IntoIterator<Item = Interval>) -> Answer {
    let mut search = Search::new(query, Duration::from_secs(10), Usual::default());
    windows.into_iter().for_each(|window| search.add_interval(window));
    search.end_window();
    search.conclude().unwrap()
}

#[test]
fn the_past_is_incidents_in_order_of_time_and_standing_problems_apart() {
    let windows = (0..60).map(|at| {
        let mut api = service("api", 0.3);
        let mut loads =
            vec![service("pod", 0.1).throttled(if (50..53).contains(&at) { 0.9 } else { 0.2 })];
        for (times, hog) in [(5..25, "backup"), (40..42, "etl")] {
            if times.contains(&at) {
                api = api.behind(hog, 0.9, 20);
                loads.push(batch(hog, 1.5).behind("api", 0.5, 9));
                loads.push(Load(calling(service("client", 0.01).0, "/api", 9000)));
            }
        }
        loads.push(api);
        let mut window = window(at, &loads);
        window.health.looked_ns = 10 * SECOND;
        window
    });
    let described = |incident: &Incident| {
        let victims =
            Vec::from_iter(incident.victims.iter().map(|victim| victim.workload.name.clone()));
        (incident.period, incident.is_standing, victims.join(" "))
    };
    let expected = [
        (period(0, 600), true, "pod".to_owned()),
        (period(50, 250), false, "api client".to_owned()),
        (period(400, 420), false, "api client".to_owned()),
        (period(500, 530), false, "pod".to_owned()),
    ];
    assert_eq!(Vec::from_iter(search(None, windows).incidents.iter().map(described)), expected);
}

#[test]
fn a_wait_counts_the_same_early_and_late_in_a_window() {
    for (cpus, is_harm) in [(0.9, false), (0.1, true)] {
        for troubled_at in [0, 9] {
            let mut diagnoser = Diagnoser::new(None);
            for at in 0..10 {
                let threads = if at == troubled_at { 0.5 } else { 0.0 };
                diagnoser
                    .add_interval(window(at, &[service("api", cpus).behind("etl", threads, 100)]));
            }
            let diagnoses = diagnoser.conclude(&Usual::default()).unwrap().diagnoses;
            assert_eq!(!diagnoses.is_empty(), is_harm);
        }
    }
}

#[test]
fn the_usual_outlasts_a_restart_and_is_the_same_looked_up_as_passed_through() {
    // Its use rises with time, so other samples would give another level.
    let windows = Vec::from_iter((0..1000).map(|at| {
        let mut web = service("web", at as f64 / 1000.0);
        web.0.workload = container("web-7d9f8b6c5d-x2x4q");
        let mut window = window(at, &[web]);
        window.span = Span {
            start_mono_ns: window.span.start_mono_ns + MS,
            end_mono_ns: window.span.end_mono_ns + MS,
        };
        window
    }));
    let mut passed_through = Usual::default();
    windows.iter().for_each(|window| passed_through.learn(window));
    let mut looked_up = Usual::default();
    for unix_ns in Usual::times_to_sample(windows[999].end_unix_ns()) {
        looked_up.learn(windows.iter().find(|window| window.end_unix_ns() > unix_ns).unwrap());
    }
    let restarted = container("web-5bf7c8d9b4-zzz99");
    let [passed, looked] = [passed_through, looked_up].map(|usual| {
        Vec::from_iter(usual.of(&restarted).unwrap().each().map(|figures| figures.cpus))
    });
    assert!(passed.len() > 15 && passed.len() < 34);
    assert_eq!(passed, looked);
}
