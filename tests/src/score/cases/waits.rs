//! A workload that only sleeps: for a lock, a file system or another program.

use std::fs;
use std::path::Path;

use rustix::process::Signal;

use super::{Case, Plan};
use crate::score::expected::Expected;
use crate::score::grade::text;
use crate::score::meter::Pace::Open;
use crate::score::programs::tell;

const WAITS: &str = "waits";

pub fn held_file_lock() -> Case {
    Case::new(Expected::cause("worker", &["blocked"]).culprit("backup"), |stage| {
        let lock = stage.write("lock", "")?;
        let worker = stage.calls("worker", Open(10.0, 1), &format!("run flock {lock} true"))?;
        Ok(Plan::fault(worker, move |stage| {
            stage.start("backup", &format!("/usr/bin/flock --no-fork {lock} sleep 600"))
        }))
    })
    .in_group(WAITS)
    .fitted()
}

/// A neighbour uses the local disk meanwhile. The file system's own server may be named.
pub fn stopped_fuse() -> Case {
    let expected = Expected::cause("reader", &["disk", "blocked"]).may_blame("bindfs");
    let expected = expected.evidence("file_system", |name| text(name).contains("fuse"));
    Case::new(expected, |stage| {
        let (source, mounted) = (stage.file("source"), stage.file("mounted"));
        fs::create_dir(&source)?;
        fs::create_dir(&mounted)?;
        stage.random_file("source/data", 4 << 20)?;
        stage.start("bindfs", &format!("bindfs -f -o attr_timeout=3600 {source} {mounted}"))?;
        let data = format!("{mounted}/data");
        stage.wait_until("bindfs", || Path::new(&data).exists())?;
        let reader = stage.calls("reader", Open(20.0, 1), &format!("reread --forget {data} 4"))?;
        let writes =
            "--size=4M --rw=randwrite --direct=1 --rate_iops=100 --time_based --runtime=600";
        let file = stage.file_on_disk("backup");
        stage.start("backup", &format!("fio --name=backup --thread --filename={file} {writes}"))?;
        Ok(Plan::fault(reader, |stage| stage.workload("bindfs")?.signal(Signal::STOP)))
    })
    .in_group(WAITS)
    .fitted()
}

pub fn table_lock() -> Case {
    Case::new(Expected::harmless("postgres").may_blame("migration"), |stage| {
        let postgres = stage.postgres("postgres")?;
        let shop = postgres.bench(stage, "shop", 100)?;
        Ok(Plan::fault(shop, move |stage| {
            let sql = "BEGIN; LOCK TABLE pgbench_accounts; SELECT pg_sleep(600)";
            postgres.start_sql(stage, "migration", sql)
        }))
    })
    .in_group(WAITS)
    .fitted()
}

/// A mutex comes to be held across a 5 ms call. No request waits for the store.
pub fn mutex_beside_a_throttled_store() -> Case {
    Case::new(Expected::harmless("orders"), |stage| {
        let store = stage.redis("store")?;
        stage.workload("store")?.limit_cpu(0.02)?;
        let port = stage.java("orders", Some(store))?;
        tell(port, "/start-reporting")?;
        let users = stage.calls("users", Open(300.0, 16), &format!("http {port} /order"))?;
        Ok(Plan::fault(users, move |_| tell(port, "/widen-the-mutex")))
    })
    .in_group(WAITS)
    .fitted()
}

pub fn pool_before_a_throttled_redis() -> Case {
    Case::new(Expected::harmless("nginx").server("pool").server("redis"), |stage| {
        let redis = stage.redis("redis")?;
        let pool = stage.java("pool", Some(redis))?;
        let nginx = stage.nginx("nginx", &[pool])?;
        let users = stage.calls("users", Open(150.0, 8), &format!("http {nginx} /lookup"))?;
        let probe = stage.probe_redis(redis)?;
        Ok(Plan::fault(users, |stage| stage.workload("redis")?.limit_cpu(0.03)).awaiting(probe))
    })
    .in_group(WAITS)
    .fitted()
}

/// A JVM collects over and over, beside a neighbour that uses 0.03 CPUs.
pub fn full_heap() -> Case {
    Case::new(Expected::harmless("jvm"), |stage| {
        let port = stage.java("jvm", None)?;
        stage.calls("sidecar", Open(30.0, 1), "burn 1000")?;
        let users = stage.calls("users", Open(100.0, 8), &format!("http {port} /render"))?;
        Ok(Plan::fault(users, move |_| tell(port, "/fill-the-heap")))
    })
    .fitted()
}
