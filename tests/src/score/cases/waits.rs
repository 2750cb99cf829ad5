//! A workload that only sleeps: for a file lock or a file system.

use std::fs;
use std::path::Path;

use rustix::process::Signal;

use super::{Case, Plan};
use crate::score::expected::Expected;
use crate::score::grade::text;
use crate::score::meter::Pace::Open;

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
