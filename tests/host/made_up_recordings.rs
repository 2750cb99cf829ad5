//! The commands that read a recording, on made-up recordings that the store's own writer has made.

use std::fs::{self, File, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use cgmeter_model::{Culprit, Field, Row, Workload};
use cgmeter_store::{BlockEncoder, FileWriter};
use cgmeter_testing::history::{busy, interval, period};
use cgmeter_testing::sample::{cgroup, container};
use cgmeter_tests::agent::{Rows, cgmeter, output};
use cgmeter_tests::cgroup::Cgroup;
use cgmeter_tests::close;
use cgmeter_tests::load::{Process, enter};
use rustix::fs::{CWD, FileType, Mode, mknodat};
use serde_json::Value;
use tempfile::TempDir;

use crate::host::recording::{from, rfc3339};

const LIMIT_MIB: u32 = 200;

/// A recording has at least this many intervals of 10 s, and more if they would have too many jobs.
const INTERVALS: u64 = 500;
const MOST_JOBS_PER_INTERVAL: u64 = 1000;

/// The CPUs that each job keeps busy during its one interval.
const JOB_CPUS: f64 = 0.001;

/// One job in this many is held back by `/hog`.
const HELD_BACK_RATIO: u64 = 10;

/// Sums of floating-point seconds differ from the exact ones by less than this.
const ROUNDING_PERCENT: f64 = 1e-6;

/// A recording of jobs that each last one interval, beside three workloads that matter:
///
/// - `/hog` runs throughout.
/// - `/web` waits behind a new job in each interval, and in the second half also behind `/hog`.
/// - `/cron` does next to nothing and ends in the first interval. It returns in the last, and is busy.
struct Churn {
    dir: TempDir,
    file: PathBuf,
    jobs: u64,
    intervals: u64,
}

impl Churn {
    fn record(jobs: u64, job: impl Fn(u64) -> Arc<Workload>) -> Result<Self> {
        let dir = tempfile::tempdir()?;
        let file = dir.path().join("churn.cgmeter");
        File::create(&file)?;
        let mut writer = FileWriter::open(&file)?;
        let mut encoder = BlockEncoder::default();
        let [hog, web, cron] = ["/hog", "/web", "/cron"].map(cgroup);
        let intervals = INTERVALS.max(jobs / MOST_JOBS_PER_INTERVAL);
        let each = jobs / intervals;
        let mut blocks = Vec::new();
        for at in 0..intervals {
            let job_row = |number: u64| {
                let behind = number.is_multiple_of(HELD_BACK_RATIO).then_some((&hog, 0.03));
                Row { ended: true, ..busy(&job(number), JOB_CPUS, behind) }
            };
            let mut rows = Vec::from_iter((at * each..(at + 1) * each).map(job_row));
            let mut web_row = busy(&web, 0.5, (at >= intervals / 2).then_some((&hog, 0.4)));
            web_row.culprits.push(Culprit { workload: rows[0].workload.clone(), wait_ns: 1000 });
            web_row.usage.increase(Field::WaitNs, 1000);
            rows.extend([web_row, busy(&hog, 1.0, None)]);
            if at == 0 {
                rows.push(Row { ended: true, ..busy(&cron, JOB_CPUS / 2.0, None) });
            } else if at == intervals - 1 {
                rows.push(busy(&cron, intervals as f64 / 10.0, None));
            }
            blocks.push(encoder.encode(&interval(at, rows)));
            if blocks.len() == 50 {
                writer.append(&std::mem::take(&mut blocks))?;
            }
        }
        writer.append(&blocks)?;
        Ok(Self { dir, file, jobs, intervals })
    }

    fn of_distinct_jobs(jobs: u64) -> Result<Self> {
        Self::record(jobs, |number| cgroup(&format!("/batch.slice/job-{number}.scope")))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Runs a reader under the limit, and hands over each line of its output.
    fn each_line(&self, args: &str, mut take: impl FnMut(&str) -> Result<()>) -> Result<()> {
        let limited = Cgroup::metered()?;
        limited.limit_memory(LIMIT_MIB)?;
        let mut command = cgmeter(args);
        command.arg("--from").arg(&self.file).current_dir(&self.dir).stdout(Stdio::piped());
        let began = Instant::now();
        let mut reader = Process::spawn(enter(&limited, &mut command)?)?;
        for line in BufReader::new(reader.0.stdout.take().context("no output")?).lines() {
            take(&line?)?;
        }
        let status = reader.0.wait()?;
        let peak_mib = limited.peak_mib();
        println!("{args}: {peak_mib:.0?} MiB with the page cache, {:.1?}", began.elapsed());
        ensure!(status.success(), "{args}: {status}");
        // A host with swap would not have killed it.
        ensure!(peak_mib.is_none_or(|mib| mib < LIMIT_MIB.into()), "{args} reached the limit");
        Ok(())
    }

    fn text(&self, args: &str) -> Result<String> {
        let mut text = String::new();
        self.each_line(args, |line| {
            text.extend([line, "\n"]);
            Ok(())
        })?;
        Ok(text)
    }

    fn first_json(&self, args: &str) -> Result<Value> {
        let text = self.text(&format!("{args} --format json"))?;
        Ok(serde_json::from_str(text.lines().next().context("no answer")?)?)
    }

    /// Each job has a row or is counted in the note, and `[overflow]` has the CPU time of the latter.
    fn check_table(&self) -> Result<()> {
        let table = self.text("stat")?;
        let cpu_percent = |id: &str| {
            let line = table.lines().find(|line| line.ends_with(id)).context(id.to_owned())?;
            anyhow::Ok(line.split_whitespace().next().context("no cell")?.parse::<f64>()?)
        };
        let (_, note) = table.split_once("Note: [overflow] sums ").context("no note")?;
        let folded: f64 = note.split(' ').next().context("no count")?.parse()?;
        let listed = table.lines().filter(|line| line.contains("job-")).count() as f64;
        // The count rests on a Bloom filter, which errs a few times in two million.
        close("jobs", listed + folded, self.jobs as f64, 0.001)?;
        let folded_percent = 100.0 * JOB_CPUS * folded / self.intervals as f64;
        // The table has one decimal.
        ensure!((cpu_percent("[overflow]")? - folded_percent).abs() < 0.06);
        ensure!(
            [cpu_percent("/hog")?, cpu_percent("/web")?, cpu_percent("/cron")?]
                == [100.0, 50.0, 10.0]
        );
        Ok(())
    }

    /// Every job has a row. `cpu_s` finds that figure in a line, which is `None` for a heading.
    fn check_rows(&self, format: &str, cpu_s: impl Fn(&str) -> Option<f64>) -> Result<()> {
        let mut rows = 0;
        let mut total_s = 0.0;
        self.each_line(&format!("stat --format {format}"), |line| {
            if !["/web", "/hog", "/cron"].iter().any(|path| is_row_of(line, path))
                && let Some(seconds) = cpu_s(line)
            {
                rows += 1;
                total_s += seconds;
            }
            Ok(())
        })?;
        ensure!(rows == self.jobs, "{rows} rows");
        close("CPU time", total_s, 10.0 * JOB_CPUS * self.jobs as f64, ROUNDING_PERCENT)
    }

    fn check_report(&self) -> Result<()> {
        let page = self.text("report -o /dev/stdout")?;
        let (_, rest) = page.split_once("This machine ran ").context("no count")?;
        let count = rest.split(' ').next().context("no count")?.parse()?;
        close("workloads", count, self.jobs as f64 + 3.0, 0.001)?;
        let (_, delays) = page.split_once("<tbody>").context("no delays")?;
        let worst = delays.lines().find(|line| line.contains("<tr>")).context("no delay")?;
        ensure!(worst.contains("<td>hog</td>") && worst.contains("<td>web</td>"), "{worst}");
        Ok(())
    }

    fn check_diff(&self) -> Result<()> {
        let middle =
            rfc3339(UNIX_EPOCH + Duration::from_nanos(period(0, 5 * self.intervals).end_unix_ns));
        let half_s = 5 * self.intervals;
        let diff = self.first_json(&format!("diff --at {middle} --duration {half_s}s"))?;
        let web = &diff["workloads"][0];
        let changes = web["changes"].as_array().context("no changes")?;
        let blames_hog =
            changes.iter().any(|change| change["culprit"] == "hog" && change["after"] == 0.4);
        ensure!(web["name"] == "web" && blames_hog, "{web}");
        Ok(())
    }

    fn check_why(&self) -> Result<()> {
        for stretch in ["--duration 6h", "--since 2026-12-25", "--since 2026-12-25 --duration 20m"]
        {
            for workload in ["", "web"] {
                let text = self.text(&format!("why {workload} {stretch} --format json"))?;
                let web = text.lines().find(|line| is_row_of(line, "/web")).context("no web")?;
                ensure!(
                    serde_json::from_str::<Value>(web)?["culprit"]["cgroup"] == "/hog",
                    "{web}"
                );
            }
        }
        let hog = self.first_json("why hog --duration 6h")?;
        ensure!(hog["victims"][0]["cgroup"] == "/web", "{}", hog["victims"][0]);
        let cron_s = self.first_json("why cron --duration 6h")?["cpu_s"].as_f64();
        close(
            "cron",
            cron_s.context("no time")?,
            self.intervals as f64 + 5.0 * JOB_CPUS,
            ROUNDING_PERCENT,
        )
    }

    fn check_every_reader(&self) -> Result<()> {
        self.check_table()?;
        self.check_rows("csv", |line| line.split(',').nth(5)?.parse().ok())?;
        self.check_rows("json", |line| {
            line.split_once("\"cpu_s\":")?.1.split(',').next()?.parse().ok()
        })?;
        self.check_report()?;
        self.check_diff()?;
        self.check_why()?;
        self.text("save -o saved.cgmeter").map(drop)
    }
}

/// Whether the first path in a line of JSON or CSV is this one.
fn is_row_of(line: &str, path: &str) -> bool {
    let first_path = line.split(['"', ',']).find(|cell| cell.starts_with('/'));
    first_path == Some(path)
}

pub fn half_a_million_brief_cgroups_are_read_in_200_mib() -> Result<()> {
    let churn = Churn::of_distinct_jobs(500_000)?;
    churn.check_table()?;
    churn.check_report()?;
    churn.check_diff()
}

pub fn every_reader_takes_two_million_brief_cgroups_in_200_mib() -> Result<()> {
    Churn::of_distinct_jobs(2_000_000)?.check_every_reader()
}

pub fn every_reader_takes_the_replicas_of_one_job_in_200_mib() -> Result<()> {
    // Kubernetes draws the end of a pod's name from these.
    const LETTERS: &[u8] = b"bcdfghjklmnpqrstvwxz";
    let pod = |number: u64| {
        let letter = |place| char::from(LETTERS[(number / 20_u64.pow(place) % 20) as usize]);
        container(&format!("job-{}", String::from_iter((0..5).map(letter))))
    };
    Churn::record(500_000, pod)?.check_every_reader()
}

pub fn every_reader_takes_long_paths_in_200_mib() -> Result<()> {
    let parent = format!("/{}", "n".repeat(245)).repeat(15);
    Churn::record(100_000, |number| cgroup(&format!("{parent}/job-{number}")))?.check_every_reader()
}

pub fn a_file_with_process_names_is_only_for_its_owner() -> Result<()> {
    let churn = Churn::of_distinct_jobs(INTERVALS)?;
    let write = |command: &str, path: &PathBuf| {
        from(&churn.file, &format!("{command} --duration 30s -o {}", path.display()))?.succeeded()
    };
    let mode = |path: &PathBuf| anyhow::Ok(path.metadata()?.permissions().mode() & 0o777);
    for command in ["report", "save", "stat --format json"] {
        let path = churn.path("output");
        write(command, &path)?;
        ensure!(mode(&path)? == 0o600, "{command} made mode {:o}", mode(&path)?);
        let length = path.metadata()?.len();
        fs::write(&path, vec![b'x'; 2 * length as usize])?;
        fs::set_permissions(&path, Permissions::from_mode(0o644))?;
        write(command, &path)?;
        ensure!(mode(&path)? == 0o600 && path.metadata()?.len() == length, "{command} over a file");
        fs::remove_file(path)?;
    }

    ensure!(write("report", &"/dev/stdout".into())?.stdout.contains("</html>"));
    let fifo = churn.path("fifo");
    mknodat(CWD, &fifo, FileType::Fifo, Mode::from_raw_mode(0o640), 0)?;
    let fifo_mode = mode(&fifo)?;
    let reader = thread::spawn({
        let fifo = fifo.clone();
        move || fs::read_to_string(fifo)
    });
    write("report", &fifo)?;
    let page = reader.join().ok().context("the reader panicked")??;
    ensure!(page.contains("</html>") && mode(&fifo)? == fifo_mode);
    Ok(())
}

pub fn stored_data_is_filtered_and_a_flag_for_measuring_is_refused() -> Result<()> {
    let churn = Churn::of_distinct_jobs(INTERVALS)?;
    let stat = |flags| from(&churn.file, &format!("stat --format json {flags}"))?.succeeded();
    let paths = |rows: &Rows| Vec::from_iter(rows.0.iter().filter_map(|row| row.cgroup.clone()));
    let rows = stat("--exclude /batch.slice --exclude /h*")?.rows()?;
    ensure!(paths(&rows) == ["/cron", "/web"], "{} rows", rows.0.len());
    close("unnamed", rows.blame_s("other_workloads"), rows.wait_s(), ROUNDING_PERCENT)?;
    let rows = stat("--include /batch.slice --exclude */job-7.scope")?.rows()?;
    ensure!(rows.0.len() as u64 == INTERVALS - 1);
    stat("--exclude /web/helper")?.said_once(&["--exclude /web/helper matches no workload"])?;

    let why = |flags| anyhow::Ok(from(&churn.file, &format!("why {flags}"))?.succeeded()?.stdout);
    let (of_all, of_the_rest) = (why("")?, why("--exclude /web")?);
    ensure!(of_all.contains("web lost"), "{of_all}");
    ensure!(of_the_rest.starts_with("No incident"), "{of_the_rest}");

    let part = churn.dir.path().join("part.cgmeter");
    from(&churn.file, &format!("save --include /web -o {}", part.display()))?.succeeded()?;
    let rows = from(&part, "stat --format json")?.succeeded()?.rows()?;
    ensure!(paths(&rows) == ["/web"], "{} rows", rows.0.len());
    close("unnamed", rows.blame_s("other_workloads"), rows.wait_s(), ROUNDING_PERCENT)?;

    from(&churn.file, "stat --group-by pod")?.refused(2, &["--group-by", "stored intervals"])?;
    let mut shared = cgmeter("stat --format csv --from");
    output(shared.arg(&churn.file).env("CGMETER_PRESET", "vm-profile"))?.succeeded().map(drop)
}
