//! Recording on a machine that goes wrong, in a guest whose `vdc` has ext4.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;

use super::incidents::shell;
use crate::agent::{Agent, Rows, cgmeter, output};
use crate::{host, wait_until};

const FIFREEZE: u32 = 0xc004_5877;
const FITHAW: u32 = 0xc004_5878;

/// An agent that also prints each interval as it ends.
struct Recorder {
    agent: Agent,
    folder: &'static str,
}

pub fn disks_in_trouble() -> Result<()> {
    host::require_guest()?;
    shell("mkdir -p /mnt /small && mount -t ext4 /dev/vdc /mnt")?;
    // The recording is too young to have anything that it could give up.
    shell("mount -t tmpfs -o size=4m none /small")?;
    let recorder = Recorder::start("/small/recording")?;
    recorder.endure(
        "the disk is full",
        || shell("! cat /dev/zero >/small/hog 2>/dev/null"),
        || shell("rm /small/hog"),
    )?;
    recorder.stop_and_compare()?;
    shell("umount /small")?;

    let recorder = Recorder::start("/mnt/recording")?;
    let disk = File::open("/mnt")?;
    recorder.endure("has hung", || ioctl(&disk, FIFREEZE), || ioctl(&disk, FITHAW))?;
    // As after an error, with `errors=remount-ro`.
    recorder.endure(
        "cannot record",
        || shell("echo u >/proc/sysrq-trigger"),
        || shell("mount -o remount,rw /mnt"),
    )?;
    drop(disk);
    recorder.stop_and_compare()?;
    shell("umount /mnt")
}

/// On a disk that is far smaller than `--record-size`, the newest intervals are recorded whatever
/// others do to it.
pub fn recording_on_a_small_disk() -> Result<()> {
    host::require_guest()?;
    shell("mkdir -p /tiny && mount -t tmpfs -o size=400k,nr_inodes=40 none /tiny")?;
    let start = || Recorder::with_flags("/tiny/recording", "--interval 20ms");
    let recorder = start()?;
    let first_part = Path::new("/tiny/recording/part-000001.cgmeter");
    // An interval is printed before it is recorded, so the first part may not have been begun yet.
    recorder.wait_for_new_parts()?;
    wait_until("the oldest part to go", || Ok(!first_part.exists()))?;
    let disk = rustix::fs::statvfs("/tiny")?;
    ensure!(disk.f_bavail >= disk.f_blocks / 5, "only {} blocks are free", disk.f_bavail);

    // Others take every block, and then every inode.
    shell("! cat /dev/zero >/tiny/hog 2>/dev/null")?;
    recorder.wait_for_new_parts()?;
    let log = recorder.agent.stop()?.stderr;
    ensure!(log.matches("less than a fifth").count() == 1, "{log}");
    let recorder = start()?;
    recorder.wait_for_new_parts()?;
    // If the agent ran meanwhile, the loop could also take each inode that it gave up. It is meant
    // to stop giving then.
    recorder.agent.process.freeze()?;
    shell("rm /tiny/hog; for n in $(seq 40); do touch /tiny/empty-$n 2>/dev/null; done; true")?;
    ensure!(rustix::fs::statvfs("/tiny")?.f_favail == 0, "some inodes are free");
    recorder.agent.process.signal(Signal::CONT)?;
    recorder.wait_for_new_parts()?;
    recorder.agent.stop()?;
    output(&mut cgmeter("stat --from /tiny/recording"))?.succeeded()?;
    shell("umount /tiny")
}

pub fn recording_across_clock_steps() -> Result<()> {
    const YEAR_S: i64 = 365 * 24 * 3600;
    host::require_guest()?;
    let recorder = Recorder::with_flags("/tmp/steps", "--interval 500ms --record-age 10m")?;
    for step_s in [YEAR_S, -YEAR_S - 3600, 3600] {
        shell(&format!("date -s @$(($(date +%s) + {step_s})) >/dev/null"))?;
        recorder.wait_intervals(4)?;
    }
    recorder.stop_and_compare()?;
    let read = output(&mut cgmeter("stat --from /tmp/steps"))?.succeeded()?;
    read.said_once(&["The clock was set back"])?;
    // The latest is the last that was recorded, and not the one from a year ahead.
    let latest =
        output(&mut cgmeter("stat --from /tmp/steps --duration 100ms --format json"))?.rows()?;
    let time = humantime::parse_rfc3339(&latest.0.first().context("no rows")?.time)?;
    ensure!(
        time.elapsed().is_ok_and(|age| age < Duration::from_secs(600)),
        "the latest is {time:?}"
    );
    Ok(())
}

/// This never returns. The test kills the emulator as soon as it sees the last line.
pub fn record_until_the_power_cut() -> Result<()> {
    host::require_guest()?;
    shell("mkdir -p /mnt && mount -t ext4 -o commit=600 /dev/vdc /mnt")?;
    let recorder = Recorder::start("/mnt/night")?;
    recorder.wait_intervals(12)?;
    let tainted = fs::read_to_string("/proc/sys/kernel/tainted")?;
    println!("intervals: {}\nverdict: passed\ntainted: {tainted}the end", recorder.printed());
    loop {
        std::thread::park();
    }
}

pub fn after_the_power_cut() -> Result<()> {
    host::require_guest()?;
    shell("mkdir -p /mnt && mount -t ext4 /dev/vdc /mnt")?;
    let kept = read_whole("/mnt/night")?.intervals().len();
    println!("intervals: {kept}");
    Recorder::start("/mnt/night")?.agent.stop()?;
    let again = output(&mut cgmeter("stat --from /mnt/night --interval 10ms --format json"))?
        .succeeded()?;
    ensure!(
        again.rows()?.intervals().len() > kept && !again.stderr.contains("damaged"),
        "{}",
        again.stderr
    );
    Ok(())
}

impl Recorder {
    fn start(folder: &'static str) -> Result<Self> {
        Self::with_flags(folder, "--interval 500ms")
    }

    fn with_flags(folder: &'static str, flags: &str) -> Result<Self> {
        let flags =
            format!("run -e cs {flags} --exporter console --listen 127.0.0.1:0 --record {folder}");
        let recorder = Self { agent: Agent::start(&mut cgmeter(&flags))?, folder };
        recorder.wait_intervals(3)?;
        Ok(recorder)
    }

    /// Between `begin` and `end` the disk fails. The agent must go on measuring and serving, warn once with
    /// these words, count the errors, and afterwards catch up.
    fn endure(
        &self,
        words: &str,
        begin: impl Fn() -> Result<()>,
        end: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let logged = self.agent.log().len();
        let errors = self.metric("recording_errors_total")?;
        let said = |words: &str| self.agent.log()[logged..].matches(words).count();
        begin()?;
        wait_until(words, || Ok(said(words) != 0))?;
        self.wait_intervals(4)?;
        ensure!(self.metric("recording_errors_total")? > errors, "no error was counted");
        ensure!(self.metric("recording_backlog")? >= 3.0, "the intervals were not kept");
        output(&mut cgmeter(&format!("why --since 1h --from {}", self.agent.address()?)))?
            .succeeded()?;
        end()?;
        wait_until("the backlog to go", || Ok(self.metric("recording_backlog")? <= 1.0))?;
        print!("{}", &self.agent.log()[logged..]);
        // A full disk also gets a warning that the recording is cut short.
        ensure!(said("warning") - said("less than a fifth") == 1 && said("has resumed") == 1);
        Ok(())
    }

    /// Waits until two more parts have been begun, which shows that the first of them was written.
    fn wait_for_new_parts(&self) -> Result<()> {
        let newest = || {
            let names = fs::read_dir(self.folder)?.flatten().map(|entry| entry.file_name());
            let numbers = names.filter_map(|name| name.to_str()?.get(5..11)?.parse::<u32>().ok());
            anyhow::Ok(numbers.max().unwrap_or(0))
        };
        let wanted = newest()? + 2;
        wait_until("new parts", || Ok(newest()? >= wanted))
    }

    /// Expects that the recording has every interval that was printed.
    fn stop_and_compare(self) -> Result<()> {
        let printed = self.agent.stop()?.stdout.matches(", over ").count();
        let read = output(&mut cgmeter(&format!("stat --from {} --interval 10ms", self.folder)))?
            .succeeded()?;
        let recorded = read.stdout.matches(", over ").count();
        ensure!(
            recorded == printed,
            "{recorded} of {printed} intervals are recorded\n{}",
            read.stderr
        );
        Ok(())
    }

    /// How many intervals it has printed.
    fn printed(&self) -> usize {
        self.agent.printed().matches(", over ").count()
    }

    fn wait_intervals(&self, count: usize) -> Result<()> {
        let wanted = self.printed() + count;
        wait_until("more intervals", || Ok(self.printed() >= wanted))
    }

    fn metric(&self, name: &str) -> Result<f64> {
        let mut socket = TcpStream::connect(self.agent.address()?)?;
        let mut page = String::new();
        socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
        socket.read_to_string(&mut page)?;
        let line = page.lines().find(|line| line.starts_with(&format!("cgmeter_agent_{name}")));
        Ok(line
            .and_then(|line| line.rsplit(' ').next())
            .with_context(|| format!("no {name}"))?
            .parse()?)
    }
}

/// Reads a recording, which must have no gap and no damage.
fn read_whole(folder: &str) -> Result<Rows> {
    let read =
        output(&mut cgmeter(&format!("stat --from {folder} --interval 10ms --format json")))?
            .succeeded()?;
    ensure!(read.stderr.is_empty(), "{}", read.stderr);
    read.rows()
}

fn ioctl(file: &File, request: u32) -> Result<()> {
    // SAFETY: neither request reads or writes its argument.
    let status = unsafe { libc::ioctl(file.as_raw_fd(), request as _, 0) };
    ensure!(status == 0, std::io::Error::last_os_error());
    Ok(())
}
