//! Hosts on which nothing is wrong.

use super::{Case, Plan};
use crate::host;
use crate::score::expected::Expected;
use crate::score::meter::Pace::{Closed, Open};
use crate::score::stage::program;

const LIGHT: &str = "light_and_healthy";

/// The p99 of a service that is well, and the time of a job that is.
const REQUEST_S: f64 = 0.1;
const JOB_S: f64 = 5.0;

/// nginx, Node and Redis, at about 30% of two CPUs.
pub fn healthy_chain() -> Case {
    Case::new(Expected::healthy("nginx"), |stage| {
        let redis = stage.redis("redis")?;
        let api = stage.node("api", 0.8, Some(redis))?;
        let nginx = stage.nginx("nginx", &[api])?;
        let users = stage.calls("users", Open(500.0, 24), &format!("http {nginx} /"))?;
        Ok(Plan::served_within(users, REQUEST_S))
    })
    .fitted()
}

/// The job waits most of the time, as it was set up to.
pub fn idle_batch_beside_a_server() -> Case {
    Case::new(Expected::healthy("batch"), |stage| {
        let users = stage.node_with_users("api", 0.4)?;
        stage.workload("batch")?.set("cpu.idle", 1)?;
        stage.fill_the_cpus("batch")?;
        Ok(Plan::served_within(users, REQUEST_S))
    })
    .fitted()
}

pub fn busy_postgres() -> Case {
    Case::new(Expected::healthy("postgres"), |stage| {
        let postgres = stage.postgres("postgres")?;
        Ok(Plan::served_within(postgres.bench(stage, "shop", 300)?, REQUEST_S))
    })
    .in_group(LIGHT)
    .fitted()
}

pub fn idle_receiver() -> Case {
    Case::new(Expected::healthy("receiver"), |stage| {
        let port = stage.node("receiver", 0.0, None)?;
        let sender = stage.calls("sender", Open(1.0, 1), &format!("http {port} /"))?;
        Ok(Plan::served_within(sender, REQUEST_S))
    })
    .in_group(LIGHT)
    .fitted()
}

pub fn log_reader() -> Case {
    Case::new(Expected::healthy("reader"), |stage| {
        Ok(Plan::served_within(stage.log_pipe("app", "reader", 200.0)?, REQUEST_S))
    })
    .in_group(LIGHT)
    .fitted()
}

pub fn pigz_alone() -> Case {
    Case::new(Expected::healthy("pigz"), |stage| {
        let data = stage.random_file("data", 32 << 20)?;
        let job = format!("run {} -c {data}", program("pigz")?.display());
        Ok(Plan::served_within(stage.calls("pigz", Closed(1), &job)?, JOB_S))
    })
    .with_no_past()
    .fitted()
}

/// It has one job more than there are CPUs.
pub fn parallel_make() -> Case {
    Case::new(Expected::healthy("build"), |stage| {
        let jobs = host::cpus()? + 1;
        let function =
            |n| format!("int f{n}(int x) {{ while (x % {n}7) x = x * 3 + 1; return x; }}\n");
        let mut objects = String::new();
        for number in 0..2 * jobs {
            stage.write(&format!("part{number}.c"), String::from_iter((1..100).map(function)))?;
            objects += &format!(" part{number}.o");
        }
        stage.write("Makefile", format!("CFLAGS = -O2\nall:{objects}\n"))?;
        let job = format!("run {} -B -j{jobs}", program("make")?.display());
        Ok(Plan::served_within(stage.calls("build", Closed(1), &job)?, JOB_S))
    })
    .with_no_past()
    .fitted()
}
