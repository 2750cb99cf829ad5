//! Cases that need disks or a whole machine's memory, and so a guest.
//!
//! Its `vda` takes 40 ms over a request. Each spare disk takes 10 ms, and serves 200 requests a second.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};

use anyhow::{Result, ensure};

use super::{Case, Plan, Unavailable};
use crate::score::expected::{Detail, Expected, MEMORY_FILES};
use crate::score::finish;
use crate::score::meter::Pace::{Closed, Open};
use crate::score::stage::{Stage, program};
use crate::{binary, host};

const DISKS: &str = "disks";
const DISK_LAYERS: &str = "disk_layers";

/// The last letter of the next spare disk's name.
static NEXT_DISK: AtomicU8 = AtomicU8::new(b'c');

struct Disk {
    path: String,
    /// As in `8:16`.
    numbers: String,
}

/// Its data moves to the slow disk, just as a neighbour gets busy on another.
pub fn alone_on_a_slow_disk() -> Case {
    Case::new(Expected::cause("db", &["disk"]).with(Detail::Words("summary", "vda")), |stage| {
        let (fast, other) = (spare_disk()?, spare_disk()?);
        let (data, moved) = (stage.file("data"), stage.file("moved"));
        symlink(fast.path, &data)?;
        symlink("/dev/vda", &moved)?;
        let db = stage.calls("db", Open(20.0, 2), &format!("read {data}"))?;
        Ok(Plan::fault(db, move |stage| {
            fs::rename(moved, data)?;
            stage.calls("backup", Closed(4), &format!("read {}", other.path)).map(drop)
        }))
    })
    .in_a_guest()
    .in_group(DISKS)
    .fitted()
}

pub fn disk_hog() -> Case {
    Case::new(Expected::cause("db", &["disk"]).because_of("backup"), |stage| {
        let disk = spare_disk()?;
        let db = stage.calls("db", Open(30.0, 2), &format!("read {}", disk.path))?;
        start_the_backup_later(stage, &disk.path, "randread").map(|start| Plan::fault(db, start))
    })
    .in_a_guest()
    .in_group(DISKS)
    .fitted()
}

pub fn io_limit() -> Case {
    Case::new(Expected::cause("db", &["disk"]).limit("db", &["io.max"]), |stage| {
        let disk = spare_disk()?;
        let db = stage.calls("db", Open(50.0, 2), &format!("read {}", disk.path))?;
        let limit = format!("{} riops=15", disk.numbers);
        Ok(Plan::fault(db, |stage| stage.workload("db")?.set("io.max", limit)))
    })
    .in_a_guest()
    .in_group(DISKS)
    .fitted()
}

/// Its limit drops below the 16 MiB that it keeps reading.
pub fn thrashing() -> Case {
    Case::new(Expected::cause("search", &["memory"]).limit("search", MEMORY_FILES), |stage| {
        let reads = format!("reread {} 16", spare_disk()?.path);
        let search = stage.calls("search", Open(50.0, 1), &reads)?;
        Ok(Plan::fault(search, |stage| stage.workload("search")?.limit_memory(10)))
    })
    .in_a_guest()
    .in_group(DISKS)
    .fitted()
}

/// The kernel's threads issue the writes. It is right to name the writer, or nobody.
pub fn writer_behind_dm_crypt() -> Case {
    let expected = Expected::cause("db", &["disk"]).aggressor("backup").may_restrain("backup");
    Case::new(expected, |stage| {
        let key = String::from_iter(std::iter::repeat_with(|| fastrand::digit(16)).take(64));
        let table = format!("0 262144 crypt aes-xts-plain64 {key} 0 {} 0", spare_disk()?.path);
        let create = ["create", "secret", "--noudevsync", "--table", &table];
        finish(Command::new("/sbin/dmsetup").args(create))?;
        let db = stage.calls("db", Open(30.0, 2), "write /dev/dm-0")?;
        start_the_backup_later(stage, "/dev/dm-0", "randwrite").map(|start| Plan::fault(db, start))
    })
    .in_a_guest()
    .in_group(DISK_LAYERS)
    .fitted()
}

/// A sibling is promised a latency that the disk cannot give, so the kernel holds `batch` back.
pub fn io_latency() -> Case {
    let expected = Expected::cause("batch", &["disk"]).with(Detail::Limit(None, &["io.latency"]));
    Case::new(expected.may_blame("db").may_blame("batch"), |stage| {
        ensure!(stage.top().file("io.latency").is_some(), Unavailable("io.latency"));
        let disk = spare_disk()?;
        let reads = format!("read {}", disk.path);
        stage.calls("db", Open(30.0, 1), &reads)?;
        let batch = stage.calls("batch", Open(130.0, 8), &reads)?;
        let target = format!("{} target=1000", disk.numbers);
        Ok(Plan::fault(batch, |stage| stage.workload("db")?.set("io.latency", target)))
    })
    .in_a_guest()
    .in_group(DISK_LAYERS)
    .fitted()
}

/// The cost model takes the disk for a tenth as fast as it is.
pub fn io_cost() -> Case {
    let limit = Detail::Limit(None, &["io.cost", "io.weight"]);
    Case::new(Expected::cause("db", &["disk"]).with(limit), |stage| {
        let root = host::cgroup2_mount()?;
        ensure!(root.join("io.cost.qos").exists(), Unavailable("io.cost"));
        let Disk { path, numbers } = spare_disk()?;
        let db = stage.calls("db", Open(50.0, 2), &format!("read {path}"))?;
        Ok(Plan::fault(db, move |_| {
            let set = |file, value| {
                host::reconfigure(&root.join(file).to_string_lossy(), &format!("{numbers} {value}"))
            };
            set("io.cost.model", "ctrl=user model=linear rseqiops=20 rrandiops=20")?;
            set("io.cost.qos", "enable=1 ctrl=user min=100 max=100")
        }))
    })
    .in_a_guest()
    .in_group(DISK_LAYERS)
    .fitted()
}

/// A neighbour grows to 73% of the memory. The jobs of `worker` are the first that the kernel kills.
pub fn killed_by_the_host() -> Case {
    Case::new(Expected::cause("worker", &["memory"]).because_of("cache"), |stage| {
        let total_mib = host::field("/proc/meminfo", "MemTotal:")? / 1024.0;
        let mib = move |share: f64| (share * total_mib).round();
        let load = binary("load").display().to_string();
        stage.start("cache", &format!("{load} hoard {}", mib(0.5)))?;
        let job = format!("echo 1000 >/proc/self/oom_score_adj; exec {load} touch {} 1", mib(0.22));
        let job = stage.write("job.sh", job)?;
        let worker = stage.calls("worker", Closed(1), &format!("run sh {job}"))?;
        Ok(Plan::fault(worker, move |stage| {
            stage.start("cache", &format!("{load} hoard {}", mib(0.23)))
        }))
    })
    .in_a_guest()
    .fitted()
}

fn spare_disk() -> Result<Disk> {
    host::require_guest()?;
    let name = format!("vd{}", char::from(NEXT_DISK.fetch_add(1, Ordering::Relaxed)));
    let numbers = fs::read_to_string(format!("/sys/block/{name}/dev"))?;
    Ok(Disk { path: format!("/dev/{name}"), numbers: numbers.trim().to_owned() })
}

/// Returns what lets fio fill a disk's queue. It is slow to start in an emulator, so it starts
/// beforehand, and waits for a file.
fn start_the_backup_later(
    stage: &mut Stage,
    disk: &str,
    pattern: &str,
) -> Result<impl FnOnce(&mut Stage) -> Result<()> + use<>> {
    let gate = stage.write("gate.sh", "touch waiting; until [ -e go ]; do sleep 0.2; done")?;
    let job = format!(
        "--name=backup --thread --filename={disk} --size=64M --rw={pattern} --direct=1 \
         --ioengine=libaio --iodepth=32 --time_based --runtime=600"
    );
    let mut fio = stage.command("backup", program("fio")?, &job)?;
    stage.spawn(fio.arg(format!("--exec_prerun=sh {gate}")))?;
    let waiting = stage.file("waiting");
    stage.wait_until("fio", || fs::exists(&waiting).unwrap_or(false))?;
    Ok(|stage: &mut Stage| stage.write("go", "").map(drop))
}
