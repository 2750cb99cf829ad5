//! A service that waits for a CPU.

use std::os::unix::fs::symlink;

use anyhow::ensure;

use super::{Case, Plan, Unavailable};
use crate::score::expected::Expected;
use crate::score::grade::entries;
use crate::score::meter::Pace::Open;
use crate::score::questions::Asker;
use crate::score::stage::{program, set_up_beforehand};
use crate::{binary, host};

/// What `api` needs. That is near its fair share beside one busy neighbour, so its queue grows.
const API_CPUS: f64 = 0.55;

fn api_has_a_neighbour() -> Expected {
    Expected::cause("api", &["neighbour"])
}

pub fn neighbour_on_full_cpus() -> Case {
    Case::new(api_has_a_neighbour().because_of("batch").server("redis"), |stage| {
        let redis = stage.redis("redis")?;
        let api = stage.node("api", 5.0, Some(redis))?;
        let users = stage.calls("users", Open(200.0 * API_CPUS, 8), &format!("http {api} /"))?;
        let probe = stage.probe_redis(redis)?;
        set_up_beforehand("stress-ng")?;
        Ok(Plan::fault(users, |stage| stage.fill_the_cpus("batch")).awaiting(probe))
    })
    .fitted()
}

/// The job takes three quarters of the host, and waits more than anyone.
pub fn batch_arrives() -> Case {
    Case::new(api_has_a_neighbour().because_of("batch"), |stage| {
        let users = stage.node_with_users("api", API_CPUS)?;
        let job = format!("{} -1 -T{} -c", program("xz")?.display(), 3 * host::cpus()?);
        Ok(Plan::fault(users, move |stage| {
            stage.start_script("batch", &format!("exec {job} </dev/urandom"))
        }))
    })
    .fitted()
}

/// Each job takes about half a second, in a scope of its own beside `api`.
pub fn brief_jobs() -> Case {
    let expected = api_has_a_neighbour().because_of("*").aggressor("run-").may_restrain("run-");
    Case::new(expected, |stage| {
        let users = stage.node_with_users("api", API_CPUS)?;
        let job =
            format!("{} -c {}", program("xz")?.display(), stage.random_file("data", 400_000)?);
        let script = stage.write("jobs.sh", include_str!("jobs.sh").replace("JOB", &job))?;
        let parents = Vec::from_iter(stage.top().dirs().map(|dir| dir.display().to_string()));
        Ok(Plan::fault(users, move |stage| {
            for queue in 0..2 * host::cpus()? + 1 {
                stage.start("cron", &format!("/bin/sh {script} {queue} {}", parents.join(" ")))?;
            }
            Ok(())
        }))
    })
    .fitted()
}

/// The batch job has not changed, and outranks it afterwards.
pub fn least_weight() -> Case {
    let expected = api_has_a_neighbour().culprit("batch").evidence("weights", |weights| {
        weights["own"]
            .as_f64()
            .zip(weights["rival"].as_f64())
            .is_some_and(|(own, rival)| own < rival)
    });
    Case::new(expected, |stage| {
        let users = stage.node_with_users("api", 0.3)?;
        stage.fill_the_cpus("batch")?;
        Ok(Plan::fault(users, |stage| stage.workload("api")?.give_the_least_weight()))
    })
    .fitted()
}

/// Two services come to share one CPU, and the others are idle.
pub fn pinned_together() -> Case {
    let expected = api_has_a_neighbour().culprit("web").may_blame("api").evidence("cpus", |cpus| {
        entries(&cpus["allowed"]).count() == 1 && entries(&cpus["spare"]).count() > 0
    });
    Case::new(expected, |stage| {
        let users = stage.node_with_users("api", 0.42)?;
        stage.node_with_users("web", 0.42)?;
        Ok(Plan::fault(users, |stage| {
            stage.workload("api")?.set("cpuset.cpus", host::last_cpu()?)?;
            stage.workload("web")?.set("cpuset.cpus", host::last_cpu()?)
        }))
    })
    .fitted()
}

/// Two workers with no callers are narrowed to one CPU.
pub fn narrowed_cpuset() -> Case {
    let expected = Expected::cause("render", &["own_threads"])
        .evidence("cpus", |cpus| entries(&cpus["spare"]).count() > 0);
    Case::new(expected, |stage| {
        let render = stage.calls("render", Open(90.0, 2), "burn 14000")?;
        Ok(Plan::fault(render, |stage| {
            stage.workload("render")?.set("cpuset.cpus", host::last_cpu()?)
        }))
    })
    .told_by_its_past()
    .fitted()
}

/// `why` is run from the cgroup that has the 300 busy processes.
pub fn crowded_login_shell() -> Case {
    Case::new(api_has_a_neighbour().because_of("session"), |stage| {
        let users = stage.node_with_users("api", API_CPUS)?;
        // They are forked beforehand, and all begin when their pipe is closed.
        let (gate, hold) = std::io::pipe()?;
        let crowd =
            "exec 3<&0; for n in $(seq 300); do (read x <&3; while :; do :; done) & done; wait";
        let mut shell = stage.shell("session", crowd)?;
        stage.spawn(shell.stdin(gate))?;
        let asker =
            Asker { workload: stage.workload("session")?, cpu_group: Some(stage.top().clone()) };
        ensure!(
            stage.top().file("cpu.shares").is_some(),
            Unavailable("cpu controller of cgroup v1")
        );
        let session = stage.workload("session")?;
        stage.wait_until("the crowd", || {
            session.members("cgroup.procs").is_ok_and(|all| all.len() > 300)
        })?;
        // With no group of the cpu controller to itself, `api` is one task among 301.
        for name in ["api", "session"] {
            let workload = stage.workload(name)?;
            stage.top().schedule(&workload)?;
        }
        let release = move |_: &mut _| {
            drop(hold);
            Ok(())
        };
        Ok(Plan { asker: Some(asker), ..Plan::fault(users, release) })
    })
    .fitted()
}

pub fn hogs_named_cgmeter() -> Case {
    Case::new(api_has_a_neighbour().because_of("batch"), |stage| {
        let users = stage.node_with_users("api", API_CPUS)?;
        let hog = stage.file("cgmeter");
        symlink(binary("load"), &hog)?;
        Ok(Plan::fault(users, move |stage| {
            (0..2 * host::cpus()?).try_for_each(|_| stage.start("batch", &format!("{hog} spin")))
        }))
    })
    .fitted()
}
