//! Incidents on disks, in a guest. Its `vdb` is fast, and its `vdc` has ext4 and serves a few hundred
//! requests a second.

use std::fs;

use anyhow::Result;

use super::{Answer, Redis, agent, ask, expect_no_culprit, program, run, shell, why};
use crate::agent::{Agent, cgmeter, output};
use crate::cgroup::Cgroup;
use crate::load::Process;
use crate::{close, host, wait_until};

pub fn redis_beside_fio() -> Result<()> {
    host::require_guest()?;
    let server = Cgroup::fresh()?;
    let client = Cgroup::fresh()?;
    let backup = Cgroup::fresh()?;
    shell("mkdir -p /mnt && mount -t ext4 /dev/vdc /mnt")?;
    let redis = Redis::start(&server, &client, Some("/mnt".as_ref()))?;
    expect_no_culprit(&server)?;
    expect_no_culprit(&client)?;

    let job = "--name=backup --filename=/mnt/backup --size=32M --rw=randwrite --direct=1 --ioengine=libaio --iodepth=32";
    let fio = Process::spawn_in(
        &backup,
        program(&format!("fio {job} --thread --time_based --runtime=600"), None),
    )?;
    let queue_is_full = || {
        let reads_and_writes = fs::read_to_string("/sys/block/vdc/inflight")?;
        let in_flight: u32 = reads_and_writes.split_whitespace().flat_map(str::parse::<u32>).sum();
        Ok(in_flight > 16)
    };
    wait_until("fio to fill the queue", queue_is_full)?;
    let answer = why(&server)?.is("disk", Some(&backup))?;
    answer.says("/summary", "the disk vdc")?;
    answer.says("/culprit/processes/0/comm", "fio")?;
    // fio's asynchronous waits show only in samples of stacks, three a second. Emulated, it is waiting in
    // about half of them, so this needs the default duration.
    let of_fio = ask(&backup.path)?.is("disk", None)?;
    of_fio.require("its victim", of_fio.0["victims"][0]["cgroup"] == *server.path)?;
    drop((fio, redis));
    shell("umount /mnt")
}

/// Requests take the two paths in turn, and the kernel has a hidden disk for each.
pub fn neighbour_on_a_multipath_disk() -> Result<()> {
    let disk = host::multipath_disk()?;
    host::reconfigure(&format!("/sys/block/{disk}/device/iopolicy"), "round-robin")?;
    let reader = Cgroup::fresh()?;
    let scanner = Cgroup::fresh()?;
    let _reader = run(&reader, &format!("seek /dev/{disk}"))?;
    let _scanner = run(&scanner, &format!("seek /dev/{disk} --threads 16"))?;
    let answer = why(&reader)?.is("disk", Some(&scanner))?;
    answer.says("/summary", &format!("the disk {disk}"))
}

/// Past the budget, one request in 16 would often be none of a light reader's.
pub fn light_readers_are_seen_past_the_budget() -> Result<()> {
    let readers = [Cgroup::fresh()?, Cgroup::fresh()?, Cgroup::fresh()?];
    let scanner = Cgroup::fresh()?;
    let read = |reader| run(reader, "seek /dev/vdc");
    let _readers = readers.iter().map(read).collect::<Result<Vec<_>>>()?;
    let _scanner = run(&scanner, "seek /dev/vdc --threads 24")?;
    let folder = tempfile::tempdir()?;
    let recording = folder.path().display();
    let flags = format!("--record {recording} --interval 4s --duration 8s --overhead-budget 0.01%");
    output(&mut cgmeter(&format!("run {flags}")))?.succeeded()?;
    for reader in &readers {
        let question = format!("why {} --from {recording} --since 1h --format json", reader.path);
        let json = output(&mut cgmeter(&question))?.succeeded()?.stdout;
        let answer = Answer::parse(&json)?.is("disk", Some(&scanner))?;
        // Its one thread always has a request in flight. Those at either end of a look are not seen.
        let in_flight = answer.0["evidence"]["disk"]["own_in_flight"].as_f64().unwrap_or(0.0);
        close("requests in flight", in_flight, 1.0, 30.0)?;
    }
    Ok(())
}

pub fn own_io_limit() -> Result<()> {
    let reader = Cgroup::controlled("io")?;
    let _load = run(&reader, "seek /dev/vdc")?;
    expect_no_culprit(&reader)?.is("disk", None)?.says("/summary", "by its own I/O")?;
    reader.limit_reads("vdc", 20)?;
    let files = ["io.max", "blkio.throttle.read_iops_device"];
    why(&reader)?.is("disk", None)?.has_limit(&reader, &files, 20.0)?;
    Ok(())
}

/// Unlike a write to a file, a direct read of the device never sleeps uninterruptibly.
pub fn asynchronous_reads() -> Result<()> {
    let reader = Cgroup::controlled("io")?;
    let _fio = read_asynchronously_at_a_limit(&reader)?;
    why(&reader)?.is("disk", None)?.has_limit(&reader, &["io.max"], 20.0)?;
    Ok(())
}

pub(super) fn read_asynchronously_at_a_limit(reader: &Cgroup) -> Result<Process> {
    reader.limit_reads("vdc", 20)?;
    let job =
        "--name=reader --filename=/dev/vdc --rw=randread --direct=1 --ioengine=libaio --iodepth=4";
    let fio = Process::spawn_in(
        reader,
        program(&format!("fio {job} --thread --time_based --runtime=600"), None),
    )?;
    let has_read = || Ok(fs::read_to_string(reader.dir.join("io.stat"))?.contains("rios="));
    wait_until("fio to read", has_read)?;
    Ok(fio)
}

/// For one thread, PSI's `some` is the thread's own time.
pub fn stalls_agree_with_psi() -> Result<()> {
    let reader = Cgroup::fresh()?;
    let greedy = Cgroup::metered()?;
    greedy.write("memory.high", "16M")?;
    let agent = Agent::start(&mut agent("stat --format json --interval 1s"))?;
    let loads = [
        Process::load(&reader, "seek /dev/vdc --cpu 0")?,
        Process::load(&greedy, "grow 64 --cpu 1")?,
    ];
    agent.wait_intervals(5)?;
    drop(loads);
    let rows = agent.stop()?.rows()?;
    for (cgroup, resource, file) in
        [(&reader, "disk", "io.pressure"), (&greedy, "memory", "memory.pressure")]
    {
        let pressure = fs::read_to_string(cgroup.dir.join(file))?;
        let some_us = pressure.split_whitespace().find_map(|word| word.strip_prefix("total="));
        close(
            resource,
            rows.of(&cgroup.path).stall_s(resource),
            some_us.unwrap_or_default().parse::<f64>()? / 1e6,
            10.0,
        )?;
    }
    Ok(())
}
